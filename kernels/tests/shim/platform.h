// Takes the place of the kernels' cuda.h and hip.h. The fragments follow the PTX manual.

static float from_f16(u16 bits) { return widen_f16(bits); }
static u32 pack_f16(float low, float high) { return narrow_f16(low) | narrow_f16(high) << 16; }
static float power_of_two(float x) { return exp2f(x); }
static void let_next_start() {}
static void await_previous() { shim::current->has_awaited_previous = true; }
static Words* dynamic_shared() { return (Words*)shim::shared; }
static Words load_fresh(const Words* from) { return *from; }

static u32 pack_bf16(float low, float high) {
    return WARP == 64 ? round_bf16(low) | round_bf16(high) << 16 : narrow_bf16(low) | narrow_bf16(high) << 16;
}

template <bool BRAIN> static u32 multiply_add(u32 a, u32 b, u32 c) {
    auto half = [&](int shift) -> u32 {
        auto widen = BRAIN ? widen_bf16 : widen_f16;
        return (BRAIN ? narrow_bf16 : narrow_f16)(fmaf(widen(a >> shift), widen(b >> shift), widen(c >> shift)));
    };
    return half(0) | half(16) << 16;
}

static u32 mask_xor(u32 x, u32 mask, u32 bits) { return x & mask ^ bits; }
static void prefetch(const void*) {}

static float shuffle_xor(float x, int mask) {
    struct Lane { float given, taken; int mask; } own = {x, 0, mask};
    shim::together([](void** all) {
        Lane** lanes = (Lane**)all;
        for (int i = 0; i < WARP; i++) lanes[i]->taken = lanes[i ^ lanes[i]->mask]->given;
    }, &own);
    return own.taken;
}

static void require_shared(const Words* word) {
    shim::require((char*)word >= shim::shared && (char*)(word + 1) <= shim::shared_end,
                  "an address is outside shared memory");
}

// The target is spoilt at once, and filled as late as the rules allow.
static void copy_async(Words* to, const Words* from, bool valid) {
    static const Words zeros = {};
    require_shared(to);
    shim::require((u64)from % 16 == 0 && shim::current->copies < 256, "a copy is misaligned, or one too many");
    memset(to, 0xff, sizeof *to);
    shim::current->pending[shim::current->copies++] = {to, valid ? from : &zeros, shim::current->groups};
}

static void commit_copies() { shim::current->groups++; }

template <int PENDING> static void await_copies() {
    shim::Fiber& self = *shim::current;
    int kept = 0;
    for (shim::Copy* copy = self.pending; copy < self.pending + self.copies; copy++) {
        if (copy->group < self.groups - PENDING) memcpy(copy->to, copy->from, 16);
        else self.pending[kept++] = *copy;
    }
    self.copies = kept;
}

// Lanes 8m to 8m + 7 name the rows of matrix m. Lane l gets, of each matrix, two neighbours in row
// l / 4; or in column l / 4, if transposed.
template <bool TRANSPOSED> static Words load_four(const Words* row) {
    struct Lane { const u16* row; Words taken; } own = {(const u16*)row};
    require_shared(row);
    shim::together([](void** all) {
        Lane** lanes = (Lane**)all;
        for (int l = 0; l < 32; l++) {
            for (int m = 0; m < 4; m++) {
                auto at = [&](int i) -> u32 {
                    return TRANSPOSED ? lanes[8 * m + i]->row[l / 4] : lanes[8 * m + l / 4]->row[i];
                };
                lanes[l]->taken.at[m] = at(l % 4 * 2) | at(l % 4 * 2 + 1) << 16;
            }
        }
    }, &own);
    return own.taken;
}
constexpr auto load_matrices = load_four<false>, load_transposed = load_four<true>;

// m16n8k16: C (16 by 8) += A (16 by 16) times B (16 by 8).
template <float (*WIDEN)(u16)> static void mma(float (&c)[4], const Words& a, u32 b0, u32 b1) {
    struct Lane { float* c; Words a; u32 b[2]; } own = {c, a, {b0, b1}};
    shim::together([](void** all) {
        Lane** lanes = (Lane**)all;
        float a[16][16], b[16][8];
        for (int l = 0; l < 32; l++) {
            int group = l / 4, member = l % 4;
            for (int i = 0; i < 8; i++) {
                int row = i < 2 || (i >= 4 && i < 6) ? group : group + 8;
                a[row][member * 2 + (i & 1) + (i < 4 ? 0 : 8)] = WIDEN(lanes[l]->a.at[i / 2] >> i % 2 * 16);
            }
            for (int i = 0; i < 4; i++) {
                b[member * 2 + (i & 1) + (i < 2 ? 0 : 8)][group] = WIDEN(lanes[l]->b[i / 2] >> i % 2 * 16);
            }
        }
        for (int l = 0; l < 32; l++) {
            for (int k = 0; k < 16; k++) {
                for (int i = 0; i < 4; i++) lanes[l]->c[i] += a[l / 4 + (i < 2 ? 0 : 8)][k] * b[k][l % 4 * 2 + (i & 1)];
            }
        }
    }, &own);
}
constexpr auto mma_f16 = mma<widen_f16>, mma_bf16 = mma<widen_bf16>;

#include "hopper.h"
