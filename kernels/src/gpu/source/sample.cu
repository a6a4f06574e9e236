// From a row of logits to a token, in one block. The rules are those of the CPU's sampler.

struct SampleRequest {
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

#define EACH(i, from, to) _Pragma("unroll 2") for (int i = from + threadIdx.x; i < to; i += SAMPLE_THREADS)

// The logits of a vocabulary, or of a shortlist of its tokens.
struct Logits {
    const float* values;
    int count;
    // A mask is applied as the logits are read, since logprobs need them as they were.
    const u32* allowed;
    // A shortlist's tokens, in ascending order.
    const int* tokens;

    DEVICE int token(int index) const { return tokens ? tokens[index] : index; }

    DEVICE float operator[](int index) const {
        float logit = values[index];
        return !allowed || (allowed[index / 32] >> index % 32 & 1) ? logit : MINUS_INFINITY;
    }

    // Calls `visit` with the index and the logit of each that falls to this thread. Many loads are under way
    // at once, since one block has to read the whole row.
    template <class Visit> DEVICE void each(Visit visit) const {
        constexpr int AT_ONCE = 16;
        int index = threadIdx.x;
        for (; !allowed && index + (AT_ONCE - 1) * SAMPLE_THREADS < count; index += AT_ONCE * SAMPLE_THREADS) {
            float logits[AT_ONCE];
            UNROLL for (int i = 0; i < AT_ONCE; i++) logits[i] = values[index + i * SAMPLE_THREADS];
            UNROLL for (int i = 0; i < AT_ONCE; i++) visit(index + i * SAMPLE_THREADS, logits[i]);
        }
        for (; index < count; index += 4 * SAMPLE_THREADS) {
            float logits[4];
            UNROLL for (int i = 0; i < 4; i++) logits[i] = (*this)[min(index + i * SAMPLE_THREADS, count - 1)];
            UNROLL for (int i = 0; i < 4; i++) {
                if (index + i * SAMPLE_THREADS < count) visit(index + i * SAMPLE_THREADS, logits[i]);
            }
        }
    }
};

struct Ranked {
    float logit;
    int index;
};

// The best of those that rank below `bar`. Ties go to the lower index. NaN if any logit is.
DEVICE Ranked best(Logits logits, Ranked bar = {-MINUS_INFINITY, -1}) {
    Ranked own = {MINUS_INFINITY, logits.count};
    float poison = 0;
    logits.each([&](int index, float logit) {
        if (logit != logit) poison = logit;
        if (logit > own.logit && (logit < bar.logit || (logit == bar.logit && index > bar.index))) own = {logit, index};
    });
    float logit = over_block<Max>(own.logit) + over_block<Sum>(poison);
    return {logit, (int)-over_block<Max>(own.logit == logit ? -own.index : -logits.count)};
}

DEVICE bool is_finite(float x) { return x - x == 0; }

// Tallies count tokens, or their weights in units of 2^-31. As integers, they add up alike in any order.
struct Tally {
    u32 low, high;

    DEVICE void add(u32 amount) {
        if (atomicAdd(&low, amount) + amount < amount) atomicAdd(&high, 1u);
    }
};

// The search for the highest floor at which the tally of the weights still reaches a target. A weight is at
// most 1, so it has 30 bits, which are ordered as the weights are. Each pass finds ten bits of the floor.
struct Search {
    // The target is `count` tokens, or else `share` of the weights' sum.
    int count;
    float share;
    // The bits found so far, and the number still to find.
    u32 floor = 0;
    int unknown = 30;
    // What is left of the target, after the weights that are known to lie above the floor.
    u64 missing = 0;
};
static_assert(SAMPLE_THREADS == 1 << 10, "a thread takes one value of ten bits");

// The best token weighs 1.
struct Weights {
    Logits logits;
    float largest, scale;
    // Only tokens with a weight from the floor to the ceiling are kept.
    float floor, ceiling;

    DEVICE float kept(float logit) const {
        float weight = power_of_two((logit - largest) * scale);
        return weight >= floor && weight <= ceiling ? weight : 0;
    }

    DEVICE float total() const {
        float sum = 0;
        logits.each([&](int, float logit) { sum += kept(logit); });
        return over_block<Sum>(sum);
    }

    // One pass of a search: a histogram of the next ten bits, and the bin in which the target is reached.
    DEVICE void refine(Search& search) {
        __shared__ Tally bins[SAMPLE_THREADS];
        __shared__ u64 from_bin[SAMPLE_THREADS + 1];
        __shared__ int chosen;
        int bin = threadIdx.x;
        bool is_first = search.unknown == 30;
        search.unknown -= 10;
        bins[bin] = {0, 0};
        if (bin == 0) chosen = 0, from_bin[SAMPLE_THREADS] = 0;
        __syncthreads();
        logits.each([&](int, float logit) {
            float weight = kept(logit);
            u32 place = (__float_as_uint(weight) - search.floor) >> search.unknown;
            u32 amount = search.count ? weight > 0 : (u32)(weight * 0x1p31f + 0.5f);
            if (place < SAMPLE_THREADS && amount > 0) bins[place].add(amount);
        });
        __syncthreads();
        u64 sum = (u64)bins[bin].high << 32 | bins[bin].low;
        from_bin[bin] = sum;
        for (int reach = 1; reach < SAMPLE_THREADS; reach *= 2) {
            __syncthreads();
            sum += from_bin[min(bin + reach, SAMPLE_THREADS)];
            __syncthreads();
            from_bin[bin] = sum;
        }
        __syncthreads();
        if (is_first) {
            u64 target = search.count ? search.count : (u64)((double)search.share * from_bin[0]);
            search.missing = target < 1 ? 1 : target > from_bin[0] ? from_bin[0] : target;
        }
        if (sum >= search.missing && from_bin[bin + 1] < search.missing) chosen = bin;
        __syncthreads();
        search.missing -= from_bin[chosen + 1];
        search.floor += chosen << search.unknown;
        floor = fmaxf(floor, __uint_as_float(search.floor));
        __syncthreads();
    }

    // Goes on with only the tokens that are kept, in shared memory, if a thread for each is enough.
    DEVICE void shortlist() {
        __shared__ float values[SAMPLE_THREADS];
        __shared__ int found[SAMPLE_THREADS], tokens[SAMPLE_THREADS];
        __shared__ u32 count;
        if (logits.tokens) return;
        __syncthreads();
        if (threadIdx.x == 0) count = 0;
        __syncthreads();
        bool is_full = false;
        logits.each([&](int token, float logit) {
            if (is_full || kept(logit) == 0) return;
            u32 place = atomicAdd(&count, 1u);
            is_full = place >= SAMPLE_THREADS;
            if (!is_full) found[place] = token;
        });
        __syncthreads();
        if (count > SAMPLE_THREADS) return;
        if (threadIdx.x < count) {
            int token = found[threadIdx.x], place = 0;
            for (int other = 0; other < count; other++) place += found[other] < token;
            tokens[place] = token, values[place] = logits[token];
        }
        __syncthreads();
        logits = {values, (int)count, nullptr, tokens};
    }

    // Raises the floor to the end of the search. Its first pass mostly leaves few enough for a shortlist.
    DEVICE void keep_best(Search search) {
        _Pragma("unroll 1") while (search.unknown > 0) {
            refine(search);
            if (search.unknown == 20) shortlist();
        }
    }

    // Keeps the narrowest band around the weights' geometric mean that holds `share` of their mass.
    DEVICE void keep_typical(float share) {
        float mass = total(), logs = 0, lowest = floor;
        logits.each([&](int, float logit) {
            float weight = kept(logit);
            if (weight > 0) logs += weight * logf(weight);
        });
        float centre = power_of_two(over_block<Sum>(logs) / mass * LOG2_E);
        auto set_band = [&](u32 ratio) {
            floor = fmaxf(centre / __uint_as_float(ratio), lowest), ceiling = centre * __uint_as_float(ratio);
        };
        u32 low = __float_as_uint(1), high = __float_as_uint(3.402823466e38f);
        while (low < high) {
            u32 middle = low + (high - low) / 2;
            set_band(middle);
            if (total() >= fmaxf(share * mass, lowest)) high = middle;
            else low = middle + 1;
        }
        set_band(low);
    }

    // The token at which the running sum passes `share` of the total. Each warp weighs a run of tokens, and
    // the search goes on inside one run.
    DEVICE int find(float share) const {
        constexpr int WARPS = SAMPLE_THREADS / WARP;
        __shared__ float masses[WARPS];
        int start = 0, end = logits.count;
        float left = 0;
        while (end - start > 1) {
            int run = (end - start + WARPS - 1) / WARPS, from = start + threadIdx.x / WARP * run;
            int to = min(from + run, end);
            float mass = 0;
            _Pragma("unroll 8") for (int index = from + threadIdx.x % WARP; index < to; index += WARP) {
                mass += kept(logits[index]);
            }
            mass = over_lanes<Sum>(mass);
            if (threadIdx.x % WARP == 0) masses[threadIdx.x / WARP] = mass;
            __syncthreads();
            if (end - start == logits.count) {
                for (int warp = 0; warp < WARPS; warp++) left += masses[warp];
                left *= share;
            }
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
        return logits.token(start);
    }
};

DEVICE void apply_edits(float* logits, const SampleRequest& request, Edit* edits) {
    EACH(i, request.edits[0], request.edits[3]) edits[i].original = logits[edits[i].token];
    __syncthreads();
    EACH(i, request.edits[1], request.edits[2]) logits[edits[i].token] += edits[i].amount;
    __syncthreads();
    EACH(i, request.edits[0], request.edits[1]) {
        float logit = logits[edits[i].token], penalty = request.repetition_penalty;
        logit = logit > 0 ? fminf(logit / penalty, 3.402823466e38f) : logit * penalty;
        if (edits[i].amount > 0) logit -= request.presence_penalty + request.frequency_penalty * edits[i].amount;
        logits[edits[i].token] = logit;
    }
    __syncthreads();
    EACH(i, request.edits[2], request.edits[3]) logits[edits[i].token] = MINUS_INFINITY;
    __syncthreads();
}

#define SMALLEST_WEIGHT 1.17549435e-38f

// Negative if no token is left to request.
DEVICE int choose(Logits logits, const SampleRequest& request, Ranked first) {
    if (!is_finite(first.logit)) return -1;
    if (request.temperature < 1e-5f || request.top_k == 1) return first.index;
    Weights weights = {logits, first.logit, LOG2_E / request.temperature, SMALLEST_WEIGHT, 2};
    _Pragma("unroll 1") for (int by_share = 0; by_share < 2; by_share++) {
        if (by_share ? request.top_p < 1 : request.top_k > 0) {
            weights.keep_best({by_share ? 0 : request.top_k, request.top_p});
        }
    }
    weights.floor = fmaxf(weights.floor, fminf(request.min_p, 1));
    if (request.typical_p < 1) weights.keep_typical(request.typical_p);
    return weights.find(request.random);
}

// The logprobs of `token` and of the likeliest tokens, of which `first` is the best.
DEVICE void report(Logits logits, int token, Ranked first, int alternatives, Result& result) {
    Weights weights = {logits, first.logit, LOG2_E, 0, 2};
    float log_total = logf(weights.total());
    if (threadIdx.x == 0) result.logprob = logits[token] - first.logit - log_total;
    Ranked next = first;
    if (alternatives > 3) {
        // A token that is far too unlikely to have a weight can still be among them, so the list must be full.
        Search search = {alternatives};
        weights.refine(search);
        weights.shortlist();
        if (weights.logits.count >= alternatives) logits = weights.logits;
        next = best(logits);
    }
    for (int rank = 0; rank < alternatives && is_finite(next.logit); rank++) {
        if (threadIdx.x == 0) {
            result.top[result.alternatives++] = {(u32)logits.token(next.index), next.logit - first.logit - log_total};
        }
        if (rank + 1 < alternatives) next = best(logits, next);
    }
}

KERNEL(sample, SAMPLE_THREADS)(float* logits, int width, const SampleRequest* requests, Edit* edits, Result* results) {
    begin();
    logits += (u64)blockIdx.x * width;
    const SampleRequest& request = requests[blockIdx.x];
    Result& result = results[blockIdx.x];
    Logits all = {logits, width};
    Logits masked = {logits, width, request.mask < 0 ? nullptr : (const u32*)(edits + request.mask)};
    Ranked first = best(all);
    int token = is_finite(first.logit) ? request.forced : -1;
    if (is_finite(first.logit) && request.forced < 0) {
        bool edited = request.edits[3] > request.edits[0];
        if (edited) apply_edits(logits, request, edits);
        token = choose(masked, request, edited || masked.allowed ? best(masked) : first);
        __syncthreads();
        EACH(i, request.edits[0], request.edits[3]) logits[edits[i].token] = edits[i].original;
        __syncthreads();
    }
    if (threadIdx.x == 0) {
        result.token = max(token, 0);
        result.outcome = token < 0 ? 0 : request.logprobs < 0 ? 1 : 2;
        result.alternatives = 0;
    }
    if (token >= 0 && request.logprobs >= 0) report(all, token, first, request.logprobs, result);
}
