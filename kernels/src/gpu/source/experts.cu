// Routing to experts, and the sum of their results. Each row has `chosen` routes, which follow each other.

// A warp takes a row. `values` has three rows: what is added to the logits, what is added to the scores for the
// choice, and what the weights are multiplied by. Logits that are not numbers give such weights, for the first expert.
KERNEL(route, WARP)(const float* logits, int stride, const float* values, int count, int chosen, int sigmoid,
                    int normalised, Route* routes) {
    begin();
    logits += (u64)blockIdx.x * stride, routes += blockIdx.x * chosen;
    auto score = [&](int expert) {
        float logit = logits[expert] + values[expert];
        return sigmoid ? times_sigmoid(1, logit) : logit;
    };
    float highest = 0, total = 0, last_best = -MINUS_INFINITY;
    auto mass = [&](int expert) { return sigmoid ? score(expert) : expf(score(expert) - highest); };

    // Each round finds the best of those after the last round's, in the order of scores and then of indices.
    for (int round = 0, last_expert = -1; round < chosen; round++) {
        float best = MINUS_INFINITY;
        int own = count;
        for (int expert = threadIdx.x; expert < count; expert += WARP) {
            float biased = score(expert) + values[count + expert];
            bool is_after = biased < last_best || (biased == last_best && expert > last_expert);
            if (is_after && biased > best) best = biased, own = expert;
        }
        last_best = over_lanes<Max>(best);
        last_expert = -over_lanes<Max>(best == last_best ? -own : -count);
        int expert = last_expert < count ? last_expert : 0;
        if (round == 0) highest = score(expert);
        total += mass(expert);
        if (threadIdx.x == 0) routes[round] = {expert, mass(expert) * values[2 * count + expert]};
    }
    float all = 0;
    for (int expert = threadIdx.x; expert < count; expert += WARP) all += mass(expert);
    all = over_lanes<Sum>(all);
    float divisor = (normalised ? total + 1e-20f : sigmoid ? 1 : all) + 0 * all;
    for (int round = 0; round < chosen && threadIdx.x == 0; round++) routes[round].weight /= divisor;
}

KERNEL(combine, ROW_THREADS)(Rows results, const Route* routes, int chosen, int width, Rows out) {
    begin();
    int column = own_eight();
    if (column >= width) return;
    float sums[8] = {}, values[8];
    for (int route = blockIdx.x * chosen; route < (blockIdx.x + 1) * chosen; route++) {
        results.load((u64)route * width + column, values);
        UNROLL for (int i = 0; i < 8; i++) sums[i] += routes[route].weight * values[i];
    }
    out.store((u64)blockIdx.x * width + column, sums);
}
