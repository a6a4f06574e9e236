// A few rows of activations times a matrix that has one row per output. A matrix with `scales`, one
// for each output, is float8.

DEVICE void load_weights(const u8* weights, bool fp8, u64 index, float (&w)[8]) {
    if (!fp8) return Rows{(u64)weights}.load(index, w);
    u64 codes = ((const u64*)weights)[index / 8];
    Words words;
    UNROLL for (int i = 0; i < 4; i++) words.at[i] = spread_fp8(codes >> i / 2 * 32, i % 2);
    unpack<true>(words, w);
    UNROLL for (int i = 0; i < 8; i++) w[i] *= 0x1p120f;
}

// The portable product: a warp takes MATVEC_OUTPUTS outputs of ROWS rows.
template <int ROWS>
DEVICE void multiply_rows(const u8* weights, const float* scales, const float* bias, Rows x, int first_row, int rows,
                          int inputs, int outputs, Rows out) {
    int lane = threadIdx.x % WARP;
    int first_output = (blockIdx.x * (MATVEC_THREADS / WARP) + threadIdx.x / WARP) * MATVEC_OUTPUTS;
    float sums[ROWS][MATVEC_OUTPUTS] = {};
    _Pragma("unroll 2") for (int input = lane * 8; input < inputs; input += WARP * 8) {
        float w[MATVEC_OUTPUTS][8], values[8];
        UNROLL for (int o = 0; o < MATVEC_OUTPUTS; o++) {
            load_weights(weights, scales != nullptr, (u64)min(first_output + o, outputs - 1) * inputs + input, w[o]);
        }
        UNROLL for (int r = 0; r < ROWS; r++) {
            if (first_row + r >= rows) continue;
            x.load((u64)(first_row + r) * inputs + input, values);
            UNROLL for (int o = 0; o < MATVEC_OUTPUTS; o++) {
                UNROLL for (int i = 0; i < 8; i++) sums[r][o] += w[o][i] * values[i];
            }
        }
    }
    UNROLL for (int r = 0; r < ROWS; r++) {
        if (first_row + r >= rows) continue;
        UNROLL for (int o = 0; o < MATVEC_OUTPUTS; o++) {
            float sum = over_lanes<Sum>(sums[r][o]);
            int output = first_output + o;
            if (lane == 0 && output < outputs) {
                if (scales) sum *= scales[output];
                out.set((u64)(first_row + r) * outputs + output, bias ? sum + bias[output] : sum);
            }
        }
    }
}

KERNEL(matvec, MATVEC_THREADS)(const u8* weights, const float* scales, Rows x, int rows, int inputs,
                               int outputs, Rows out) {
    begin();
    multiply_rows<MATVEC_ROWS>(weights, scales, nullptr, x, blockIdx.y * MATVEC_ROWS, rows, inputs, outputs, out);
}

// The same for each route, with its expert's matrix. `share` routes in a row have the same row of `x`.
KERNEL(matvec_routed, MATVEC_THREADS)(const ExpertMatrix* matrices, const Route* routes, Rows x, int share, int inputs,
                                      int outputs, Rows out) {
    begin();
    const ExpertMatrix matrix = matrices[routes[blockIdx.y].expert];
    x = x.from((u64)(blockIdx.y / share) * inputs), out = out.from((u64)blockIdx.y * outputs);
    multiply_rows<1>((const u8*)matrix.weights, matrix.scales, matrix.bias, x, 0, 1, inputs, outputs, out);
}
