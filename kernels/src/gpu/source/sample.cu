// From a row of logits to a token, in one block. The rules are those of the CPU's sampler.

struct Draw {
    float repetition_penalty, presence_penalty, frequency_penalty, temperature, top_p, min_p, typical_p, random;
    int top_k;
    // Negative for none.
    int forced, logprobs;
    // Where among the edits the row's mask lies. Negative for none.
    int mask;
    // The row's edits: penalised tokens from the first bound on, then biased ones, then banned ones.
    int edits[4];
};

struct Edit {
    u32 token;
    // How often it was generated, or its bias.
    float amount;
    // Logprobs are those from before the edits, so the kernel keeps the logit here meanwhile.
    float original;
};

struct Result {
    // A draw that failed has token zero, which the next step may embed.
    u32 token;
    // 0 if it failed, 1 for a token, 2 for a token with logprobs.
    u32 outcome;
    float logprob;
    u32 alternatives;
    struct {
        u32 token;
        float logprob;
    } top[RESULT_WORDS / 2 - 2];
};

#define EACH(i, from, to) _Pragma("unroll 8") for (int i = from + threadIdx.x; i < to; i += SAMPLE_THREADS)

// A mask is applied as the logits are read, since logprobs need them as they were.
struct Logits {
    const float* values;
    const u32* allowed;

    DEVICE float operator[](int token) const {
        return !allowed || (allowed[token / 32] >> token % 32 & 1) ? values[token] : MINUS_INFINITY;
    }
};

struct Ranked {
    float logit;
    int token;
};

// The best token of those that rank below `bar`. Ties go to the lower token. NaN if any logit is.
DEVICE Ranked best(Logits logits, int width, Ranked bar = {-MINUS_INFINITY, -1}) {
    Ranked own = {MINUS_INFINITY, width};
    float poison = 0;
    EACH(token, 0, width) {
        float logit = logits[token];
        if (logit != logit) poison = logit;
        if (logit > own.logit && (logit < bar.logit || (logit == bar.logit && token > bar.token))) own = {logit, token};
    }
    float logit = over_block<Max>(own.logit) + over_block<Sum>(poison);
    return {logit, (int)-over_block<Max>(own.logit == logit ? -own.token : -width)};
}

DEVICE bool is_finite(float x) { return x - x == 0; }

// The best token weighs 1.
struct Weights {
    Logits logits;
    int width;
    float largest, scale;
    // A token that weighs more is not kept.
    float ceiling;

    DEVICE float of(int token) const { return power_of_two((logits[token] - largest) * scale); }

    DEVICE float kept(int token, float floor) const {
        float weight = of(token);
        return weight >= floor && weight <= ceiling ? weight : 0;
    }

    DEVICE float total(float floor) const {
        float sum = 0;
        EACH(token, 0, width) sum += kept(token, floor);
        return over_block<Sum>(sum);
    }

    // The highest floor, from `lowest` to 1, at which the number or the sum of the weights still
    // reaches `target`. Positive floats are ordered like their bits; a pass keeps an eighth of those.
    DEVICE float highest_floor(float lowest, float target, bool count) const {
        u32 low = __float_as_uint(lowest), end = __float_as_uint(1) + 1;
        while (end - low > 1) {
            u32 stride = (end - low + 7) / 8, passed = 0;
            float tallies[7] = {};
            EACH(token, 0, width) {
                float weight = of(token);
                UNROLL for (int i = 0; i < 7; i++) {
                    if (weight >= __uint_as_float(low + (i + 1) * stride)) tallies[i] += count ? 1 : weight;
                }
            }
            UNROLL for (int i = 0; i < 7; i++) {
                passed += over_block<Sum>(tallies[i]) >= target && low + (i + 1) * stride < end;
            }
            low += passed * stride;
            if (low + stride < end) end = low + stride;
        }
        return __uint_as_float(low);
    }

    // Finds the narrowest band around the weights' geometric mean that holds `share` of their mass.
    // Sets its ceiling, and returns its floor.
    DEVICE float keep_typical(float floor, float share) {
        float mass = total(floor), logs = 0;
        EACH(token, 0, width) {
            float weight = kept(token, floor);
            if (weight > 0) logs += weight * logf(weight);
        }
        float centre = power_of_two(over_block<Sum>(logs) / mass * LOG2_E);
        u32 low = __float_as_uint(1), high = __float_as_uint(3.402823466e38f);
        while (low < high) {
            u32 middle = low + (high - low) / 2;
            ceiling = centre * __uint_as_float(middle);
            if (total(fmaxf(centre / __uint_as_float(middle), floor)) >= fmaxf(share * mass, floor)) high = middle;
            else low = middle + 1;
        }
        ceiling = centre * __uint_as_float(low);
        return fmaxf(centre / __uint_as_float(low), floor);
    }

    // The token at which the running sum passes `left`. Each warp weighs a run of tokens, and the
    // search goes on inside one run.
    DEVICE int find(float floor, float left) const {
        constexpr int WARPS = SAMPLE_THREADS / WARP;
        __shared__ float masses[WARPS];
        int start = 0, end = width;
        while (end - start > 1) {
            int run = (end - start + WARPS - 1) / WARPS, from = start + threadIdx.x / WARP * run;
            int to = min(from + run, end);
            float mass = 0;
            _Pragma("unroll 8") for (int token = from + threadIdx.x % WARP; token < to; token += WARP) {
                mass += kept(token, floor);
            }
            mass = over_lanes<Sum>(mass);
            if (threadIdx.x % WARP == 0) masses[threadIdx.x / WARP] = mass;
            __syncthreads();
            int chosen = 0;
            float before = 0, sum = 0;
            for (int warp = 0; warp < WARPS && sum <= left; warp++) {
                if (masses[warp] > 0) chosen = warp, before = sum;
                sum += masses[warp];
            }
            __syncthreads();
            left -= before;
            start += chosen * run;
            end = min(start + run, end);
        }
        return start;
    }
};

DEVICE void apply_edits(float* logits, const Draw& draw, Edit* edits) {
    EACH(i, draw.edits[0], draw.edits[3]) edits[i].original = logits[edits[i].token];
    __syncthreads();
    EACH(i, draw.edits[1], draw.edits[2]) logits[edits[i].token] += edits[i].amount;
    __syncthreads();
    EACH(i, draw.edits[0], draw.edits[1]) {
        float logit = logits[edits[i].token], penalty = draw.repetition_penalty;
        logit = logit > 0 ? fminf(logit / penalty, 3.402823466e38f) : logit * penalty;
        if (edits[i].amount > 0) logit -= draw.presence_penalty + draw.frequency_penalty * edits[i].amount;
        logits[edits[i].token] = logit;
    }
    __syncthreads();
    EACH(i, draw.edits[2], draw.edits[3]) logits[edits[i].token] = MINUS_INFINITY;
    __syncthreads();
}

// Negative if no token is left to draw.
DEVICE int choose(Logits logits, int width, const Draw& draw, Ranked first) {
    if (!is_finite(first.logit)) return -1;
    if (draw.temperature < 1e-5f || draw.top_k == 1) return first.token;
    Weights weights = {logits, width, first.logit, LOG2_E / draw.temperature, 2};
    float floor = 1.17549435e-38f;
    if (draw.top_k > 0) floor = weights.highest_floor(floor, draw.top_k, true);
    if (draw.top_p < 1) floor = weights.highest_floor(floor, draw.top_p * weights.total(floor), false);
    floor = fmaxf(floor, fminf(draw.min_p, 1));
    if (draw.typical_p < 1) floor = weights.keep_typical(floor, draw.typical_p);
    return weights.find(floor, draw.random * weights.total(floor));
}

KERNEL(sample, SAMPLE_THREADS)(float* logits, int width, const Draw* draws, Edit* edits, Result* results) {
    begin();
    logits += (u64)blockIdx.x * width;
    const Draw& draw = draws[blockIdx.x];
    Result& result = results[blockIdx.x];
    Logits all = {logits, nullptr}, masked = {logits, draw.mask < 0 ? nullptr : (const u32*)(edits + draw.mask)};
    Ranked first = best(all, width);
    int token = is_finite(first.logit) ? draw.forced : -1;
    if (is_finite(first.logit) && draw.forced < 0) {
        bool edited = draw.edits[3] > draw.edits[0];
        if (edited) apply_edits(logits, draw, edits);
        token = choose(masked, width, draw, edited || masked.allowed ? best(masked, width) : first);
        EACH(i, draw.edits[0], draw.edits[3]) logits[edits[i].token] = edits[i].original;
        __syncthreads();
    }
    if (threadIdx.x == 0) {
        result.token = max(token, 0);
        result.outcome = token < 0 ? 0 : draw.logprobs < 0 ? 1 : 2;
        result.alternatives = 0;
    }
    if (token < 0 || draw.logprobs < 0) return;

    float log_total = logf(Weights{all, width, first.logit, LOG2_E, 2}.total(0));
    if (threadIdx.x == 0) result.logprob = logits[token] - first.logit - log_total;
    Ranked next = first;
    for (int rank = 0; rank < draw.logprobs && is_finite(next.logit); rank++) {
        if (threadIdx.x == 0) {
            result.top[result.alternatives++] = {(u32)next.token, next.logit - first.logit - log_total};
        }
        if (rank + 1 < draw.logprobs) next = best(all, width, next);
    }
}
