// Products with matrices that stay in a block format, which FORMAT_* numbers. A row holds, in turn:
//
//   the codes, 8 or 4 bits each, in the order of the inputs
//   Q6_K: two more bits of each code
//   16 bits for each run of 32: its factor as float16; Q4_K: its scale and min; Q6_K: its two scales
//   Q4_K and Q6_K: the factor and the offset of each block of 256, as float16
//
// and is padded to whole Words.

// The weights of 32 neighbouring inputs.
template <int FORMAT> struct Run {
    static constexpr bool BYTES = FORMAT == FORMAT_Q8_0, SIX = FORMAT == FORMAT_Q6_K, K = SIX || FORMAT == FORMAT_Q4_K;
    static constexpr int CODE_BYTES = BYTES ? 32 : SIX ? 24 : 16;

    Words codes[BYTES ? 2 : 1];
    u64 high;
    // A weight is its code times the scale of its half, plus the base of its half.
    float scales[2], bases[2];

    DEVICE void load(const u8* matrix, int inputs, int output, int run) {
        int runs = inputs / 32, row_bytes = (runs * (CODE_BYTES + 2) + (K ? runs / 2 : 0) + 15) / 16 * 16;
        const u8* row = matrix + (u64)output * row_bytes;
        UNROLL for (int i = 0; i <= BYTES; i++) codes[i] = ((const Words*)row)[(run << BYTES) + i];
        high = SIX ? ((const u64*)(row + runs * 16))[run] : 0;
        u32 own = ((const u16*)(row + runs * CODE_BYTES))[run];
        u32 block = K ? ((const u32*)(row + runs * (CODE_BYTES + 2)))[run / 8] : own;
        float factor = from_f16(block);
        UNROLL for (int half = 0; half < 2; half++) {
            scales[half] = SIX ? factor * ((int)(own >> 8 * half & 255) - 128) : K ? factor * (own & 255) : factor;
            bases[half] = K && !SIX ? from_f16(block >> 16) * (own >> 8) : scales[half] * (BYTES ? -128 : SIX ? -32 : -8);
        }
    }

    // A code goes into the low bits of 2^23, since converting an integer is slow.
    DEVICE void eight(int part, float (&w)[8]) const {
        UNROLL for (int i = 0; i < 8; i++) {
            u32 code = BYTES ? codes[part / 2 * BYTES].at[part % 2 * 2 + i / 4] >> i % 4 * 8 & 255 : codes[0].at[part] >> 4 * i & 15;
            if (SIX) code |= ((u32)(high >> 16 * part) >> 2 * i & 3) << 4;
            w[i] = (__uint_as_float(0x4b000000u | code) - 0x1p23f) * scales[part / 2] + bases[part / 2];
        }
    }
};

#define WITH_FORMAT(format, call)                                        \
    if (format == FORMAT_Q8_0) call(FORMAT_Q8_0);                        \
    else if (format == FORMAT_Q4_0) call(FORMAT_Q4_0);                   \
    else if (format == FORMAT_Q4_K) call(FORMAT_Q4_K);                   \
    else call(FORMAT_Q6_K)

// `out` has `stride` values in a row, since it may have other matrices' outputs too.
struct Product {
    const u8* weights;
    Rows x;
    int rows, inputs, outputs;
    Rows out;
    int stride;
};

template <int FORMAT> DEVICE void widen_row(const u8* matrix, int inputs, int output, Rows out) {
    for (int index = threadIdx.x; index < inputs / 32; index += blockDim.x) {
        Run<FORMAT> run;
        run.load(matrix, inputs, output, index);
        UNROLL for (int part = 0; part < 4; part++) {
            float w[8];
            run.eight(part, w);
            out.store((u64)blockIdx.x * inputs + index * 32 + part * 8, w);
        }
    }
}

// The portable product: a warp takes MATVEC_OUTPUTS outputs of MATVEC_ROWS rows, and a lane a run.
template <int FORMAT> DEVICE void by_lanes(const Product& p) {
    int lane = threadIdx.x % WARP, first_row = blockIdx.y * MATVEC_ROWS;
    int first_output = (blockIdx.x * (MATVEC_THREADS / WARP) + threadIdx.x / WARP) * MATVEC_OUTPUTS;
    float sums[MATVEC_ROWS][MATVEC_OUTPUTS] = {};
    for (int index = lane; index < p.inputs / 32; index += WARP) {
        Run<FORMAT> runs[MATVEC_OUTPUTS];
        UNROLL for (int o = 0; o < MATVEC_OUTPUTS; o++) {
            runs[o].load(p.weights, p.inputs, min(first_output + o, p.outputs - 1), index);
        }
        UNROLL for (int part = 0; part < 4; part++) {
            float w[MATVEC_OUTPUTS][8], values[8];
            UNROLL for (int o = 0; o < MATVEC_OUTPUTS; o++) runs[o].eight(part, w[o]);
            UNROLL for (int r = 0; r < MATVEC_ROWS; r++) {
                if (first_row + r >= p.rows) continue;
                p.x.load((u64)(first_row + r) * p.inputs + index * 32 + part * 8, values);
                UNROLL for (int o = 0; o < MATVEC_OUTPUTS; o++) {
                    UNROLL for (int i = 0; i < 8; i++) sums[r][o] += w[o][i] * values[i];
                }
            }
        }
    }
    UNROLL for (int r = 0; r < MATVEC_ROWS; r++) {
        if (first_row + r >= p.rows) continue;
        UNROLL for (int o = 0; o < MATVEC_OUTPUTS; o++) {
            float sum = over_lanes<Sum>(sums[r][o]);
            if (lane == 0 && first_output + o < p.outputs) p.out.set((u64)(first_row + r) * p.stride + first_output + o, sum);
        }
    }
}

#define WIDEN(FORMAT) widen_row<FORMAT>(matrix, inputs, output, out)
#define BY_LANES(FORMAT) by_lanes<FORMAT>({weights, x, rows, inputs, outputs, out, stride})

// Each block widens the row of its token, which is as for `embed`; or without tokens, of its own number.
KERNEL(widen_blocks, ROW_THREADS)(const u8* matrix, int format, const int* tokens, const u32* results, int inputs,
                                  Rows out) {
    begin();
    int output = tokens ? tokens[blockIdx.x] : blockIdx.x;
    if (output < 0) output = results[~output * RESULT_WORDS];
    WITH_FORMAT(format, WIDEN);
}

KERNEL(matvec_blocks, MATVEC_THREADS)(const u8* weights, int format, Rows x, int rows, int inputs, int outputs,
                                      Rows out, int stride) {
    begin();
    WITH_FORMAT(format, BY_LANES);
}

#if TENSOR_CORES

// A block takes 16 outputs of TENSOR_ROWS rows, and its warps share the inputs. A lane widens a run of two
// outputs in its registers. A sum does not care for the order of its terms, so the lane presents those,
// and the same run of a row, as the inputs that it is due.
template <int FORMAT> DEVICE void by_tensor_cores(const Product& p, float (&sums)[TENSOR_ROWS / 8][4]) {
    int line = threadIdx.x % 32 / 4, count = p.inputs / 32;
    for (int first = threadIdx.x / 32 * 4; first < count; first += MATVEC_THREADS / 32 * 4) {
        int index = first + threadIdx.x % 4;
        Run<FORMAT> runs[2];
        UNROLL for (int o = 0; o < 2; o++) {
            runs[o].load(p.weights, p.inputs, min((int)blockIdx.x * 16 + 8 * o + line, p.outputs - 1), min(index, count - 1));
        }
        UNROLL for (int part = 0; part < 4; part++) {
            Words w[2];
            UNROLL for (int o = 0; o < 2; o++) {
                float values[8];
                runs[o].eight(part, values);
                w[o] = pack<BF16>(values);
            }
            UNROLL for (int n = 0; n < TENSOR_ROWS / 8; n++) {
                int first_row = blockIdx.y * TENSOR_ROWS + n * 8;
                if (first_row >= p.rows) continue;
                Words b = {};
                if (first_row + line < p.rows && index < count) {
                    b = p.x.as<Words>()[((u64)(first_row + line) * count + index) * 4 + part];
                }
                UNROLL for (int k = 0; k < 4; k += 2) {
                    Words a = {{w[0].at[k], w[1].at[k], w[0].at[k + 1], w[1].at[k + 1]}};
                    if (BF16) mma_bf16(sums[n], a, b.at[k], b.at[k + 1]);
                    else mma_f16(sums[n], a, b.at[k], b.at[k + 1]);
                }
            }
        }
    }
}

#define BY_TENSOR_CORES(FORMAT) by_tensor_cores<FORMAT>({weights, x, rows, inputs, outputs, out, stride}, sums)

KERNEL(stream_blocks, MATVEC_THREADS)(const u8* weights, int format, Rows x, int rows, int inputs, int outputs,
                                      Rows out, int stride) {
    __shared__ float shares[MATVEC_THREADS / 32][TENSOR_ROWS][16];
    begin();
    float sums[TENSOR_ROWS / 8][4] = {};
    WITH_FORMAT(format, BY_TENSOR_CORES);
    UNROLL for (int n = 0; n < TENSOR_ROWS / 8; n++) {
        UNROLL for (int i = 0; i < 4; i++) {
            shares[threadIdx.x / 32][n * 8 + threadIdx.x % 4 * 2 + i % 2][i / 2 * 8 + threadIdx.x % 32 / 4] = sums[n][i];
        }
    }
    __syncthreads();
    for (int i = threadIdx.x; i < TENSOR_ROWS * 16; i += MATVEC_THREADS) {
        int row = blockIdx.y * TENSOR_ROWS + i / 16, output = blockIdx.x * 16 + i % 16;
        float sum = 0;
        UNROLL for (int warp = 0; warp < MATVEC_THREADS / 32; warp++) sum += shares[warp][i / 16][i % 16];
        if (row < rows && output < outputs) out.set((u64)row * stride + output, sum);
    }
}

#endif
