// The host defines WARP (lanes in a warp), BF16 (1 if 16-bit numbers are bfloat16, 0 if float16),
// TENSOR_CORES, and the block and tile sizes that it launches with.

typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned int u32;
typedef unsigned long long u64;

#define DEVICE __device__ inline __attribute__((always_inline))
// The threads of a block, and optionally the blocks that must fit a multiprocessor's registers.
#define KERNEL(name, ...) extern "C" __global__ void __launch_bounds__(__VA_ARGS__) name
#define UNROLL _Pragma("unroll")
#define MINUS_INFINITY __uint_as_float(0xff800000u)
#define LOG2_E 1.4426950408889634f

// The widest load or store.
struct alignas(16) Words {
    u32 at[4];
};

DEVICE u32 round_bf16(float x) {
    u32 bits = __float_as_uint(x);
    return x != x ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}
