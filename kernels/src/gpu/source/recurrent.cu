// Recurrent layers. A block takes a part of one sequence's state through all its new tokens, in registers.
//
// A slot holds, for each layer, the last inputs of its convolution, and then for each head and each of its
// values a line with an entry for each key.

// A span of padding has no rows. A slot is negative where there is none.
struct Span {
    int first_row, rows, state;
};

// Two sizes in one argument.
struct Sizes {
    u64 both;

    DEVICE int first() const { return (int)both; }
    DEVICE int second() const { return both >> 32; }
};

DEVICE Rows in_float32(const float* values) { return Rows{(u64)values | 1}; }

// A thread takes eight channels. `weights` has a row for each tap, and one of biases. `widths` are those of `out`
// and of `x`.
KERNEL(convolve, ROW_THREADS)(Rows x, Rows weights, int silu, const Span* spans, const int* saved, float* states,
                              u64 slot_len, Sizes widths, Rows out) {
    constexpr int HISTORY = CONVOLUTION_TAPS - 1;
    begin();
    const Span span = spans[blockIdx.x];
    int column = own_eight(), channels = widths.first();
    if (column >= channels || span.rows == 0) return;
    float w[CONVOLUTION_TAPS + 1][8], inputs[CONVOLUTION_TAPS][8] = {};
    UNROLL for (int tap = 0; tap <= CONVOLUTION_TAPS; tap++) weights.load(tap * channels + column, w[tap]);
    UNROLL for (int age = 0; age < HISTORY; age++) {
        if (span.state >= 0) in_float32(states).load(span.state * slot_len + age * channels + column, inputs[age]);
    }
    for (int row = span.first_row; row < span.first_row + span.rows; row++) {
        x.load((u64)row * widths.second() + column, inputs[HISTORY]);
        float sums[8];
        UNROLL for (int i = 0; i < 8; i++) {
            float sum = w[CONVOLUTION_TAPS][i];
            UNROLL for (int tap = 0; tap < CONVOLUTION_TAPS; tap++) sum += w[tap][i] * inputs[tap][i];
            UNROLL for (int age = 0; age < HISTORY; age++) inputs[age][i] = inputs[age + 1][i];
            sums[i] = silu ? times_sigmoid(sum, sum) : sum;
        }
        out.store((u64)row * channels + column, sums);
        int slot = saved[row];
        UNROLL for (int age = 0; age < HISTORY; age++) {
            if (slot >= 0) in_float32(states).store(slot * slot_len + age * channels + column, inputs[age]);
        }
    }
}

// How the heads are laid out, in one argument.
struct Heads {
    u64 all;

    DEVICE int heads() const { return all & 0x3fff; }
    DEVICE int key_heads() const { return all >> 14 & 0x3fff; }
    DEVICE int key_dim() const { return all >> 28 & 0x3fff; }
    DEVICE int value_dim() const { return all >> 42 & 0x3fff; }
    DEVICE bool delta_rule() const { return all >> 56 & 1; }
    DEVICE bool keys_in_turns() const { return all >> 57 & 1; }
};

// A team of KEY_TEAM lanes takes one value of one head, and each lane some runs of eight keys. Teams beyond the
// last value repeat it and write nothing, since the lanes of a warp have to meet.
KERNEL(recur, ROW_THREADS)(Rows qkv, const float* gates, const float* parameters, const Span* spans, const int* saved,
                           float* states, u64 slot_len, Heads shape, Rows out) {
    constexpr int RUNS = MAX_KEY_DIM / (8 * KEY_TEAM);
    begin();
    const Span span = spans[blockIdx.x];
    if (span.rows == 0) return;
    int heads = shape.heads(), key_dim = shape.key_dim();
    int values_width = heads * shape.value_dim(), keys_width = shape.key_heads() * key_dim;
    int team = (blockIdx.y * ROW_THREADS + threadIdx.x) / KEY_TEAM, first_key = threadIdx.x % KEY_TEAM * 8;
    int value = min(team, values_width - 1), head = value / shape.value_dim();
    int key_head = shape.keys_in_turns() ? head % shape.key_heads() : head / (heads / shape.key_heads());
    bool writes = team < values_width;
    float rate = parameters[head], bias = parameters[heads + head], skip = parameters[2 * heads + head];

    float line[RUNS][8] = {};
    UNROLL for (int run = 0; run < RUNS; run++) {
        int key = first_key + run * 8 * KEY_TEAM;
        if (writes && key < key_dim && span.state >= 0) {
            in_float32(states).load(span.state * slot_len + (u64)value * key_dim + key, line[run]);
        }
    }
    for (int row = span.first_row; row < span.first_row + span.rows; row++) {
        u64 start = (u64)row * (2 * keys_width + values_width);
        const float* own_gates = gates + (u64)row * heads * (1 + shape.delta_rule()) + head;
        float gate = own_gates[0] + bias, step = gate > 20 ? gate : log1pf(expf(gate)), decay = expf(rate * step);
        float q[RUNS][8] = {}, k[RUNS][8] = {}, v = qkv.get(start + 2 * keys_width + value), held = 0, sum = 0;
        UNROLL for (int run = 0; run < RUNS; run++) {
            int key = first_key + run * 8 * KEY_TEAM;
            if (key >= key_dim) continue;
            qkv.load(start + key_head * key_dim + key, q[run]);
            qkv.load(start + keys_width + key_head * key_dim + key, k[run]);
            UNROLL for (int i = 0; i < 8; i++) line[run][i] *= decay, held += line[run][i] * k[run][i];
        }
        float update = v * step;
        if (shape.delta_rule()) update = times_sigmoid(v - over_lanes<Sum, 1, KEY_TEAM>(held), own_gates[heads]);
        int slot = saved[row];
        UNROLL for (int run = 0; run < RUNS; run++) {
            int key = first_key + run * 8 * KEY_TEAM;
            if (key >= key_dim) continue;
            UNROLL for (int i = 0; i < 8; i++) line[run][i] += update * k[run][i], sum += line[run][i] * q[run][i];
            if (writes && slot >= 0) in_float32(states).store(slot * slot_len + (u64)value * key_dim + key, line[run]);
        }
        sum = over_lanes<Sum, 1, KEY_TEAM>(sum);
        if (writes && first_key == 0) out.set((u64)row * values_width + value, sum + skip * v);
    }
}
