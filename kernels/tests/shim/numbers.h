// 16-bit floating-point numbers, for x86-64.

static float widen_f16(unsigned short bits) { return __builtin_bit_cast(_Float16, bits); }
static float widen_bf16(unsigned short bits) { return __builtin_bit_cast(float, (unsigned)bits << 16); }
static unsigned narrow_f16(float x) { return __builtin_bit_cast(unsigned short, (_Float16)x); }

static unsigned narrow_bf16(float x) {
    unsigned bits = __builtin_bit_cast(unsigned, x), rest = bits & 0xffff, down = bits >> 16;
    return x != x ? 0x7fff : down + (rest > 0x8000 || (rest == 0x8000 && down % 2));
}
