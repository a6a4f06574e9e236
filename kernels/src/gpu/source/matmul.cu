// A few rows of activations times a matrix that has one row per output. A matrix with `scales`, one
// for each output, is float8.

// Two of a word's four float8 numbers, as bfloat16 that is too small by a factor of 2^120.
DEVICE u32 spread_fp8(u32 four, int half) {
    u32 high_bytes = __byte_perm(four, 0, half ? 0x3424 : 0x1404);
    return (high_bytes & 0x80008000u) | (high_bytes >> 4 & 0x07f007f0u);
}

DEVICE void load_weights(const u8* weights, bool fp8, u64 index, float (&w)[8]) {
    if (!fp8) return Rows{(u64)weights}.load(index, w);
    u64 codes = ((const u64*)weights)[index / 8];
    Words words;
    UNROLL for (int i = 0; i < 4; i++) words.at[i] = spread_fp8(codes >> i / 2 * 32, i % 2);
    unpack<true>(words, w);
    UNROLL for (int i = 0; i < 8; i++) w[i] *= 0x1p120f;
}

// The portable product: a warp takes MATVEC_OUTPUTS outputs of MATVEC_ROWS rows.
KERNEL(matvec, MATVEC_THREADS)(const u8* weights, const float* scales, Rows x, int rows, int inputs,
                               int outputs, Rows out) {
    begin();
    int lane = threadIdx.x % WARP, first_row = blockIdx.y * MATVEC_ROWS;
    int first_output = (blockIdx.x * (MATVEC_THREADS / WARP) + threadIdx.x / WARP) * MATVEC_OUTPUTS;
    float sums[MATVEC_ROWS][MATVEC_OUTPUTS] = {};
    _Pragma("unroll 2") for (int input = lane * 8; input < inputs; input += WARP * 8) {
        float w[MATVEC_OUTPUTS][8], values[8];
        UNROLL for (int o = 0; o < MATVEC_OUTPUTS; o++) {
            load_weights(weights, scales != nullptr, (u64)min(first_output + o, outputs - 1) * inputs + input, w[o]);
        }
        UNROLL for (int r = 0; r < MATVEC_ROWS; r++) {
            if (first_row + r >= rows) continue;
            x.load((u64)(first_row + r) * inputs + input, values);
            UNROLL for (int o = 0; o < MATVEC_OUTPUTS; o++) {
                UNROLL for (int i = 0; i < 8; i++) sums[r][o] += w[o][i] * values[i];
            }
        }
    }
    UNROLL for (int r = 0; r < MATVEC_ROWS; r++) {
        if (first_row + r >= rows) continue;
        UNROLL for (int o = 0; o < MATVEC_OUTPUTS; o++) {
            float sum = over_lanes<Sum>(sums[r][o]);
            int output = first_output + o;
            if (lane == 0 && output < outputs) {
                out.set((u64)(first_row + r) * outputs + output, scales ? sum * scales[output] : sum);
            }
        }
    }
}

#if TENSOR_CORES

// Streams the weights once through shared memory, for up to 8 * GROUPS rows. A block of four warps
// takes 128 outputs, 128 bytes of each in a step; the blocks along y share the inputs between them.
//
// The weights are the tensor cores' first operand. A sum does not care for the order of its terms, so
// a lane reads 16 adjacent bytes of both operands and presents them as the inputs that it is due.
template <int GROUPS, bool FP8> struct Stream {
    static constexpr int PARTS = FP8 ? 2 : 1, X_WORDS = 8 * PARTS, STAGE = 128 * 8 + 8 * GROUPS * X_WORDS;

    const Words *weights, *x;
    int rows, inputs, outputs;
    int first_step = 0, steps = 0;
    float sums[2][GROUPS][4] = {};

    // Odd rows are stored in another order, so that two rows read together use different banks.
    static DEVICE Words* weight_slot(int step, int row, int word) {
        return dynamic_shared() + step % STREAM_STAGES * STAGE + row * 8 + (word ^ row % 2 * 4);
    }

    static DEVICE Words* x_slot(int step, int row, int word) {
        return weight_slot(step, 128, 0) + row * X_WORDS + (word ^ row % 2 * (FP8 ? 1 : 4));
    }

    DEVICE void fetch_weights(int step) const {
        int width = inputs / (8 * PARTS), word = (first_step + step) * 8 + threadIdx.x % 8;
        UNROLL for (int i = 0; i < 8; i++) {
            int row = i * 16 + threadIdx.x / 8, output = blockIdx.x * 128 + row;
            bool valid = output < outputs && word < width;
            copy_async(weight_slot(step, row, threadIdx.x % 8),
                       weights + (valid ? (u64)output * width + word : 0), valid);
        }
    }

    DEVICE void fetch_x(int step) const {
        for (int i = threadIdx.x; i < 8 * GROUPS * X_WORDS; i += 128) {
            int row = i / X_WORDS, word = (first_step + step) * X_WORDS + i % X_WORDS;
            bool valid = row < rows && word < inputs / 8;
            copy_async(x_slot(step, row, i % X_WORDS), x + (valid ? row * (inputs / 8) + word : 0), valid);
        }
    }

    // Two 16-bit weights of the eight that are `part` of a word.
    static DEVICE u32 pair(const Words& w, int part, int index) {
        return FP8 ? multiply_bf16(spread_fp8(w.at[2 * part + index / 2], index % 2), 0x7b807b80u) : w.at[index];
    }

    DEVICE void multiply(int step) {
        int line = threadIdx.x % 32 / 4, first_row = threadIdx.x / 32 * 32 + line;
        UNROLL for (int half = 0; half < 2; half++) {
            int word = half * 4 + threadIdx.x % 4;
            Words w[4];
            UNROLL for (int i = 0; i < 4; i++) w[i] = *weight_slot(step, first_row + 8 * i, word);
            UNROLL for (int part = 0; part < PARTS; part++) {
                Words b[GROUPS];
                UNROLL for (int n = 0; n < GROUPS; n++) b[n] = *x_slot(step, n * 8 + line, word * PARTS + part);
                UNROLL for (int k = 0; k < 4; k += 2) {
                    UNROLL for (int m = 0; m < 2; m++) {
                        Words a;
                        UNROLL for (int i = 0; i < 4; i++) a.at[i] = pair(w[2 * m + i % 2], part, k + i / 2);
                        UNROLL for (int n = 0; n < GROUPS; n++) {
                            if (BF16) mma_bf16(sums[m][n], a, b[n].at[k], b[n].at[k + 1]);
                            else mma_f16(sums[m][n], a, b[n].at[k], b[n].at[k + 1]);
                        }
                    }
                }
            }
        }
    }

    // True in the last block to finish, which adds up the sums of all in a fixed order.
    DEVICE bool gather(Words* partials, u32* arrivals) {
        __shared__ bool last;
        partials += blockIdx.x * gridDim.y * 2 * GROUPS * 128 + threadIdx.x;
        UNROLL for (int tile = 0; tile < 2 * GROUPS; tile++) {
            float(&sum)[4] = sums[tile % 2][tile / 2];
            Words words;
            UNROLL for (int i = 0; i < 4; i++) words.at[i] = __float_as_uint(sum[i]), sum[i] = 0;
            partials[(blockIdx.y * 2 * GROUPS + tile) * 128] = words;
        }
        __threadfence();
        __syncthreads();
        // The counter wraps to zero, ready for the next launch.
        if (threadIdx.x == 0) last = atomicInc(arrivals + blockIdx.x, gridDim.y - 1) == gridDim.y - 1;
        __syncthreads();
        if (!last) return false;
        __threadfence();
        _Pragma("unroll 4") for (int block = 0; block < gridDim.y; block++) {
            UNROLL for (int tile = 0; tile < 2 * GROUPS; tile++) {
                Words words = load_fresh(partials + (block * 2 * GROUPS + tile) * 128);
                UNROLL for (int i = 0; i < 4; i++) sums[tile % 2][tile / 2][i] += __uint_as_float(words.at[i]);
            }
        }
        return true;
    }

    DEVICE void run(const float* scales, Rows out, Words* partials, u32* arrivals) {
        int all_steps = (inputs + 64 * PARTS - 1) / (64 * PARTS);
        first_step = all_steps * blockIdx.y / gridDim.y;
        steps = all_steps * (blockIdx.y + 1) / gridDim.y - first_step;

        // The weights do not depend on the kernel before, so memory is busy while that one ends.
        let_next_start();
        for (int step = 0; step < min(steps, STREAM_STAGES - 1); step++) fetch_weights(step);
        await_previous();
        for (int step = 0; step < STREAM_STAGES - 1; step++) {
            if (step < steps) fetch_x(step);
            commit_copies();
        }
        for (int step = 0; step < steps; step++) {
            await_copies<STREAM_STAGES - 2>();
            __syncthreads();
            int ahead = step + STREAM_STAGES - 1;
            if (ahead < steps) fetch_weights(ahead), fetch_x(ahead);
            commit_copies();
            multiply(step);
        }

        if (gridDim.y > 1 && !gather(partials, arrivals)) return;
        UNROLL for (int i = 0; i < 4; i++) {
            int output = blockIdx.x * 128 + threadIdx.x / 32 * 32 + 8 * i + threadIdx.x % 32 / 4;
            if (output >= outputs) continue;
            float scale = FP8 ? scales[output] : 1;
            UNROLL for (int j = 0; j < 2 * GROUPS; j++) {
                int row = j / 2 * 8 + threadIdx.x % 4 * 2 + j % 2;
                if (row < rows) out.set((u64)row * outputs + output, sums[i / 2][j / 2][i % 2 * 2 + j % 2] * scale);
            }
        }
    }
};

#define STREAM(name, GROUPS, FP8)                                                                          \
    KERNEL(name, 128)(const Words* weights, const float* scales, const Words* x, int rows, int inputs,     \
                      int outputs, Rows out, Words* partials, u32* arrivals) {                             \
        Stream<GROUPS, FP8>{weights, x, rows, inputs, outputs}.run(scales, out, partials, arrivals);       \
    }
STREAM(stream_8, 1, false)
STREAM(stream_32, 4, false)
STREAM(stream_fp8_8, 1, true)
STREAM(stream_fp8_32, 4, true)

#endif
