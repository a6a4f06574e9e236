// What the portable kernels need from an AMD GPU.

#ifdef __HIPCC_RTC__

DEVICE float shuffle_xor(float x, int mask) { return __shfl_xor(x, mask, WARP); }

DEVICE float from_f16(u16 bits) { return __builtin_bit_cast(_Float16, bits); }

DEVICE u32 pack_f16(float low, float high) {
    return __builtin_bit_cast(u16, (_Float16)low) | (u32)__builtin_bit_cast(u16, (_Float16)high) << 16;
}

DEVICE u32 pack_bf16(float low, float high) { return round_bf16(low) | round_bf16(high) << 16; }

DEVICE float power_of_two(float x) { return exp2f(x); }

// Kernels run strictly one after the other.
DEVICE void let_next_start() {}
DEVICE void await_previous() {}
DEVICE void prefetch(const void*) {}

#endif
