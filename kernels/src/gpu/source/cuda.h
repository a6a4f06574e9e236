// What the kernels need from an NVIDIA GPU. Inline PTX, so that NVRTC needs no header files.

#ifdef __CUDACC_RTC__

DEVICE float shuffle_xor(float x, int mask) { return __shfl_xor_sync(0xffffffffu, x, mask); }

DEVICE float from_f16(u16 bits) {
    float x;
    asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(bits));
    return x;
}

DEVICE u32 pack_f16(float low, float high) {
    u32 pair;
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
}

DEVICE u32 pack_bf16(float low, float high) {
    u32 pair;
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
}

DEVICE float power_of_two(float x) {
    asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
}

// From Hopper on, a kernel may start while the one before it still runs.
DEVICE void let_next_start() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.launch_dependents;");
#endif
}

DEVICE void await_previous() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// Panels must start at a multiple of 1,024 bytes.
DEVICE Words* dynamic_shared() {
    extern __shared__ __align__(1024) Words words[];
    return words;
}

DEVICE u32 shared_address(const void* pointer) { return (u32)__cvta_generic_to_shared(pointer); }

// Writes zeros, and reads nothing, unless `valid`. It takes no cache hint: with one, the assembler of CUDA 13.0
// can emit an instruction that names registers which nothing has written.
DEVICE void copy_async(Words* to, const Words* from, bool valid) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared_address(to)), "l"(from),
                 "r"(valid ? 16 : 0)
                 : "memory");
}

// Brings 128 bytes into the second-level cache.
DEVICE void prefetch(const void* address) { asm volatile("prefetch.global.L2 [%0];" ::"l"(address)); }

DEVICE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

template <int PENDING> DEVICE void await_copies() {
    asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
}

// Reads past the first-level cache, which does not see what other blocks write.
DEVICE Words load_fresh(const Words* from) {
    Words w;
    asm volatile("ld.global.cg.v4.u32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(w.at[0]), "=r"(w.at[1]), "=r"(w.at[2]), "=r"(w.at[3])
                 : "l"(from)
                 : "memory");
    return w;
}

#define LOAD_MATRICES(name, variant)                                                        \
    DEVICE Words name(const Words* row) {                                                   \
        Words w;                                                                            \
        asm volatile("ldmatrix.sync.aligned.m8n8.x4" variant ".shared.b16 {%0, %1, %2, %3}, [%4];" \
                     : "=r"(w.at[0]), "=r"(w.at[1]), "=r"(w.at[2]), "=r"(w.at[3])           \
                     : "r"(shared_address(row))                                             \
                     : "memory");                                                           \
        return w;                                                                           \
    }
LOAD_MATRICES(load_matrices, "")
LOAD_MATRICES(load_transposed, ".trans")

#define MMA(name, type)                                                                     \
    DEVICE void name(float (&c)[4], const Words& a, u32 b0, u32 b1) {                       \
        asm volatile("mma.sync.aligned.m16n8k16.row.col.f32." type "." type ".f32 "         \
                     "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"      \
                     : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])                       \
                     : "r"(a.at[0]), "r"(a.at[1]), "r"(a.at[2]), "r"(a.at[3]), "r"(b0), "r"(b1)); \
    }
MMA(mma_f16, "f16")
MMA(mma_bf16, "bf16")

// `a * b + c`, on pairs of bfloat16 or of float16.
template <bool BRAIN> DEVICE u32 multiply_add(u32 a, u32 b, u32 c) {
    if (BRAIN) asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
    else asm("fma.rn.f16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
    return a;
}

// `x & mask ^ bits` in one instruction. The compiler would take two, for the two constants.
DEVICE u32 mask_xor(u32 x, u32 mask, u32 bits) {
    asm("lop3.b32 %0, %0, %1, %2, 0x6a;" : "+r"(x) : "r"(mask), "r"(bits));
    return x;
}

#endif
