// The way into the KV pool, and causal attention over it, for heads of HEAD_DIM values.
//
// A layer of the pool holds, for each block and head, a page of 32 lines: 16 keys, then 16 values.
// They are float16, or with EIGHT_BIT bytes that are followed by a float32 scale for each line.
// Queries are counted through a sequence's rows token by token, and within a token through the heads
// that share a KV head. Scores are in units of log 2.

constexpr int HEAD_WORDS = HEAD_DIM / 8, PAGE_WORDS = 32 * HEAD_WORDS;
constexpr int STORED_WORDS = EIGHT_BIT ? PAGE_WORDS / 2 + 8 : PAGE_WORDS;
// Below every real score. Unlike minus infinity, it can be subtracted from itself.
#define NO_SCORE -1e30f

// The scale of scores in the high half, and the window in the low.
struct Focus {
    u64 both;

    DEVICE float scale() const { return __uint_as_float(both >> 32); }
    DEVICE int window() const { return (int)both; }
};

// Some queries of one sequence, against some of its keys.
struct Tile {
    int row, position, table;
    int first_query, queries;
    int first_key, end_key;
    // Where the unfinished sums go if other tiles cover more keys for these queries, and how many do.
    int slot, parts;

    DEVICE int last_key(int query, int group) const {
        return min(position + (first_query + query) / group, end_key - 1);
    }

    // Negative until the window is full.
    DEVICE int first_seen(int query, int group, Focus focus) const {
        return position + (first_query + query) / group + 1 - focus.window();
    }

    // The first key of the first page that any query sees.
    DEVICE int start(int group, Focus focus) const { return max(first_key, first_seen(0, group, focus) & ~15); }

    // Where a query's head starts, in rows of `width` heads.
    DEVICE u64 place(int query, int kv_head, int group, int width) const {
        query += first_query;
        return ((u64)(row + query / group) * width + kv_head * group + query % group) * HEAD_DIM;
    }
};

// Unfinished sums: the weighted values, then the highest score and the total weight.
DEVICE float* partial(float* partials, int slot, int kv_head, int kv_heads, int query) {
    return partials + ((slot * kv_heads + kv_head) * NARROW_QUERIES + query) * (HEAD_DIM + 8);
}

DEVICE void load_query(Rows qkv, u64 index, Focus focus, float (&q)[8]) {
    qkv.load(index, q);
    UNROLL for (int i = 0; i < 8; i++) q[i] *= focus.scale();
}

DEVICE void load_line(const Words* page, int line, int word, float (&x)[8]) {
    if (!EIGHT_BIT) {
        Words words = page[line * HEAD_WORDS + word];
        return unpack<false>(words, x);
    }
    u64 codes = ((const u64*)page)[line * HEAD_WORDS + word];
    float scale = ((const float*)(page + PAGE_WORDS / 2))[line];
    UNROLL for (int i = 0; i < 8; i++) x[i] = (signed char)(codes >> 8 * i) * scale;
}

DEVICE void store_line(Words* page, int line, int word, float largest, const float (&x)[8]) {
    if (!EIGHT_BIT) {
        page[line * HEAD_WORDS + word] = pack<false>(x);
        return;
    }
    u64 codes = 0;
    UNROLL for (int i = 0; i < 8; i++) codes |= (u64)((int)rintf(x[i] * (127 / largest)) & 255) << 8 * i;
    ((u64*)page)[line * HEAD_WORDS + word] = codes;
    if (word == 0) ((float*)(page + PAGE_WORDS / 2))[line] = largest / 127;
}

// Eight values from each half of a head, rotated unless they are a value's.
DEVICE void load_rotated(Rows qkv, u64 head, Rows rotations, int word, bool is_value, float (&a)[8], float (&b)[8]) {
    float cosines[8], sines[8];
    qkv.load(head + word * 8, a);
    qkv.load(head + word * 8 + HEAD_DIM / 2, b);
    rotations.load((u64)blockIdx.x * HEAD_DIM + word * 8, cosines);
    rotations.load((u64)blockIdx.x * HEAD_DIM + HEAD_DIM / 2 + word * 8, sines);
    UNROLL for (int i = 0; i < 8; i++) {
        float x = a[i], y = b[i];
        // Values stay finite, or a weight of zero would carry a NaN back to earlier tokens. The key
        // still carries it forward.
        a[i] = is_value ? fminf(fmaxf(x, -65504), 65504) : x * cosines[i] - y * sines[i];
        b[i] = is_value ? fminf(fmaxf(y, -65504), 65504) : y * cosines[i] + x * sines[i];
    }
}

// A thread takes eight values from each half of a head. `slots` is negative for rows of padding.
KERNEL(rope_and_store, ROW_THREADS)(Rows qkv, Rows rotations, const int* slots, int group, int kv_heads, Words* kv) {
    begin();
    int item = blockIdx.y * blockDim.x + threadIdx.x, head = item / (HEAD_WORDS / 2), word = item % (HEAD_WORDS / 2);
    int slot = slots[blockIdx.x], heads = group * kv_heads;
    if (slot < 0 || head >= heads + 2 * kv_heads) return;
    u64 index = ((u64)blockIdx.x * (heads + 2 * kv_heads) + head) * HEAD_DIM;
    bool is_value = head >= heads + kv_heads;
    float a[8], b[8], largest = 1e-30f, poison = 0;
    // Each thread of a head finds its scale on its own: they need not share a warp.
    for (int other = 0; EIGHT_BIT && head >= heads && other < HEAD_WORDS / 2; other++) {
        load_rotated(qkv, index, rotations, other, is_value, a, b);
        UNROLL for (int i = 0; i < 8; i++) {
            largest = fmaxf(largest, fmaxf(fabsf(a[i]), fabsf(b[i])));
            poison += 0 * a[i] + 0 * b[i];
        }
    }
    load_rotated(qkv, index, rotations, word, is_value, a, b);
    if (head < heads) {
        qkv.store(index + word * 8, a);
        qkv.store(index + word * 8 + HEAD_DIM / 2, b);
        return;
    }
    kv += ((u64)(slot / 16) * kv_heads + (head - heads) % kv_heads) * STORED_WORDS;
    store_line(kv, is_value * 16 + slot % 16, word, largest + poison, a);
    store_line(kv, is_value * 16 + slot % 16, word + HEAD_WORDS / 2, largest + poison, b);
}

#define ATTENTION_PARAMETERS                                                                                   \
    Rows qkv, const Tile *tiles, const u32 *blocks, const Words *kv, int group, int kv_heads, float *partials, \
        Rows out, Focus focus

// The portable kernel. One warp takes WARP_QUERIES queries of a tile; it reads several keys at a
// time, each across a team of lanes.
KERNEL(attend, WARP)(ATTENTION_PARAMETERS) {
    constexpr int TEAM = HEAD_WORDS <= 4 ? 4 : HEAD_WORDS <= 8 ? 8 : HEAD_WORDS <= 16 ? 16 : 32;
    begin();
    const Tile tile = tiles[blockIdx.x / kv_heads];
    int kv_head = blockIdx.x % kv_heads, first = blockIdx.y * WARP_QUERIES, word = threadIdx.x % TEAM;
    if (first >= tile.queries) return;

    float q[WARP_QUERIES][8] = {}, sums[WARP_QUERIES][8] = {}, highest[WARP_QUERIES], total[WARP_QUERIES] = {};
    int first_seen[WARP_QUERIES], last_key[WARP_QUERIES];
    UNROLL for (int r = 0; r < WARP_QUERIES; r++) {
        int query = min(first + r, tile.queries - 1);
        if (word < HEAD_WORDS) {
            load_query(qkv, tile.place(query, kv_head, group, (group + 2) * kv_heads) + word * 8, focus, q[r]);
        }
        first_seen[r] = tile.first_seen(query, group, focus);
        last_key[r] = tile.last_key(query, group);
        highest[r] = NO_SCORE;
    }
    for (int start = tile.start(group, focus); start <= last_key[WARP_QUERIES - 1]; start += WARP / TEAM) {
        int key = start + threadIdx.x / TEAM;
        float k[8] = {}, v[8] = {};
        if (key < tile.end_key && word < HEAD_WORDS) {
            const Words* page = kv + ((u64)blocks[tile.table + key / 16] * kv_heads + kv_head) * STORED_WORDS;
            load_line(page, key % 16, word, k);
            load_line(page, 16 + key % 16, word, v);
        }
        UNROLL for (int r = 0; r < WARP_QUERIES; r++) {
            float score = 0;
            UNROLL for (int i = 0; i < 8; i++) score += q[r][i] * k[i];
            score = over_lanes<Sum, 1, TEAM>(score);
            if (key < first_seen[r] || key > last_key[r]) continue;
            float high = fmaxf(highest[r], score), kept = power_of_two(highest[r] - high);
            float weight = power_of_two(score - high);
            UNROLL for (int i = 0; i < 8; i++) sums[r][i] = sums[r][i] * kept + weight * v[i];
            total[r] = total[r] * kept + weight;
            highest[r] = high;
        }
    }
    UNROLL for (int r = 0; r < WARP_QUERIES; r++) {
        float high = over_lanes<Max, TEAM>(highest[r]), kept = power_of_two(highest[r] - high);
        float weight = over_lanes<Sum, TEAM>(total[r] * kept);
        UNROLL for (int i = 0; i < 8; i++) {
            sums[r][i] = over_lanes<Sum, TEAM>(sums[r][i] * kept) / (tile.parts > 1 ? 1 : weight);
        }
        if (first + r >= tile.queries || threadIdx.x >= HEAD_WORDS) continue;
        if (tile.parts > 1) {
            float* to = partial(partials, tile.slot, kv_head, kv_heads, first + r);
            Rows{(u64)to | 1}.store(word * 8, sums[r]);
            if (word == 0) to[HEAD_DIM] = high, to[HEAD_DIM + 1] = weight;
        } else {
            out.store(tile.place(first + r, kv_head, group, group * kv_heads) + word * 8, sums[r]);
        }
    }
}

// Finishes the queries whose keys were split. `tiles` has the first part of each such set.
KERNEL(merge_attention, MERGE_THREADS)(const Tile* tiles, int group, int kv_heads, float* partials, Rows out) {
    begin();
    const Tile tile = tiles[blockIdx.x / kv_heads];
    int kv_head = blockIdx.x % kv_heads;
    for (int item = threadIdx.x; item < tile.queries * (HEAD_DIM / 2); item += blockDim.x) {
        int query = item / (HEAD_DIM / 2), dim = item % (HEAD_DIM / 2) * 2;
        float highest = NO_SCORE, total = 0, a = 0, b = 0;
        _Pragma("unroll 8") for (int part = 0; part < tile.parts; part++) {
            const float* from = partial(partials, tile.slot + part, kv_head, kv_heads, query);
            float high = fmaxf(highest, from[HEAD_DIM]);
            float kept = power_of_two(highest - high), weight = power_of_two(from[HEAD_DIM] - high);
            a = a * kept + weight * from[dim];
            b = b * kept + weight * from[dim + 1];
            total = total * kept + weight * from[HEAD_DIM + 1];
            highest = high;
        }
        out.set_pair(tile.place(query, kv_head, group, group * kv_heads) + dim, a / total, b / total);
    }
}

#if TENSOR_CORES

// Each of WARPS warps takes 16 * M queries, while KEYS keys and values at a time pass through shared
// memory. Of every 16 queries, a lane holds sums for those numbered `line` and `line + 8`.
template <int WARPS, int M, int KEYS, int STAGES> DEVICE void attend_on_tensor_cores(ATTENTION_PARAMETERS) {
    // One word of padding puts the eight rows of a matrix in different banks.
    constexpr int PITCH = HEAD_WORDS + 1, QUERIES = WARPS * M * 16;
    // The rest of the tile is read again where it is needed: registers are scarce.
    const Tile& tile = tiles[blockIdx.x / kv_heads];
    const int first_key = tile.start(group, focus), end_key = tile.end_key, table = tile.table;
    begin();
    if (end_key == 0) return;
    int kv_head = blockIdx.x % kv_heads, lane = threadIdx.x % 32, line = lane / 4, first = threadIdx.x / 32 * M * 16;
    int steps = (end_key - first_key + KEYS - 1) / KEYS;
    Words *queries = dynamic_shared(), *stages = queries + QUERIES * PITCH;

    auto fetch = [&](int step) {
        UNROLL for (int page = 0; page < KEYS / 16; page++) {
            if (step >= steps) continue;
            int key = first_key + step * KEYS + page * 16;
            u64 block = blocks[table + min(key, end_key - 1) / 16];
            const Words* from = kv + (block * kv_heads + kv_head) * STORED_WORDS;
            Words* to = stages + (step % STAGES * 2 * KEYS + page * 16) * PITCH;
            UNROLL for (int base = 0; base < PAGE_WORDS; base += WARPS * 32) {
                u32 i = base + threadIdx.x, row = i / HEAD_WORDS;
                if (PAGE_WORDS % (WARPS * 32) != 0 && i >= PAGE_WORDS) continue;
                Words* place = to + (row / 16 * KEYS + row % 16) * PITCH + i % HEAD_WORDS;
                bool stored = key + row % 16 < end_key;
                if (EIGHT_BIT) {
                    float x[8] = {};
                    if (stored) load_line(from, row, i % HEAD_WORDS, x);
                    *place = pack<false>(x);
                } else {
                    copy_async(place, from + i, stored);
                }
            }
        }
        commit_copies();
    };
    for (int step = 0; step < STAGES - 1; step++) fetch(step);
    _Pragma("unroll 4") for (int i = threadIdx.x; i < QUERIES * HEAD_WORDS; i += WARPS * 32) {
        int query = i / HEAD_WORDS, word = i % HEAD_WORDS;
        float q[8] = {};
        if (query < tile.queries) {
            load_query(qkv, tile.place(query, kv_head, group, (group + 2) * kv_heads) + word * 8, focus, q);
        }
        queries[query * PITCH + word] = pack<false>(q);
    }

    float sums[M][HEAD_WORDS][4] = {}, highest[2 * M], total[2 * M] = {};
    int seen_by_all = tile.last_key(0, group);
    UNROLL for (int r = 0; r < 2 * M; r++) highest[r] = NO_SCORE;

    for (int step = 0; step < steps; step++) {
        await_copies<STAGES - 2>();
        __syncthreads();
        fetch(step + STAGES - 1);
        const Words *keys = stages + step % STAGES * 2 * KEYS * PITCH, *values = keys + KEYS * PITCH;

        float scores[M][KEYS / 8][4] = {};
        UNROLL for (int word = 0; word < HEAD_WORDS; word += 2) {
            Words q[M];
            UNROLL for (int m = 0; m < M; m++) {
                q[m] = load_matrices(queries + (first + m * 16 + lane % 16) * PITCH + word + lane / 16);
            }
            UNROLL for (int n = 0; n < KEYS / 8; n += 2) {
                Words k = load_matrices(keys + (n * 8 + lane / 16 * 8 + lane % 8) * PITCH + word + lane / 8 % 2);
                UNROLL for (int m = 0; m < M; m++) {
                    mma_f16(scores[m][n], q[m], k.at[0], k.at[1]);
                    mma_f16(scores[m][n + 1], q[m], k.at[2], k.at[3]);
                }
            }
        }

        int start = first_key + step * KEYS;
        if (start + KEYS - 1 > seen_by_all) {
            UNROLL for (int r = 0; r < 2 * M; r++) {
                int last = tile.last_key(first + 8 * r + line, group) - start - lane % 4 * 2;
                UNROLL for (int j = 0; j < KEYS / 4; j++) {
                    if (j / 2 * 8 + j % 2 > last) scores[r / 2][j / 2][r % 2 * 2 + j % 2] = MINUS_INFINITY;
                }
            }
        }
        if (start < tile.first_seen(QUERIES - 1, group, focus)) {
            UNROLL for (int r = 0; r < 2 * M; r++) {
                int seen = max(tile.first_seen(first + 8 * r + line, group, focus), 0) - start - lane % 4 * 2;
                UNROLL for (int j = 0; j < KEYS / 4; j++) {
                    if (j / 2 * 8 + j % 2 < seen) scores[r / 2][j / 2][r % 2 * 2 + j % 2] = MINUS_INFINITY;
                }
            }
        }
        UNROLL for (int r = 0; r < 2 * M; r++) {
            float high = highest[r];
            UNROLL for (int j = 0; j < KEYS / 4; j++) high = fmaxf(high, scores[r / 2][j / 2][r % 2 * 2 + j % 2]);
            high = over_lanes<Max, 1, 4>(high);
            float kept = power_of_two(highest[r] - high);
            highest[r] = high;
            total[r] *= kept;
            UNROLL for (int j = 0; j < KEYS / 4; j++) {
                float& score = scores[r / 2][j / 2][r % 2 * 2 + j % 2];
                score = power_of_two(score - high);
                total[r] += score;
            }
            UNROLL for (int j = 0; j < 2 * HEAD_WORDS; j++) sums[r / 2][j / 2][r % 2 * 2 + j % 2] *= kept;
        }

        UNROLL for (int n = 0; n < KEYS / 8; n += 2) {
            // Two tiles of results lie in the lanes just as one first operand does.
            Words weights[M];
            UNROLL for (int j = 0; j < 4 * M; j++) {
                const float(&four)[4] = scores[j / 4][n + j % 4 / 2];
                weights[j / 4].at[j % 4] = pack_f16(four[j % 2 * 2], four[j % 2 * 2 + 1]);
            }
            UNROLL for (int word = 0; word < HEAD_WORDS; word += 2) {
                Words v = load_transposed(values + (n * 8 + lane % 16) * PITCH + word + lane / 16);
                UNROLL for (int m = 0; m < M; m++) {
                    mma_f16(sums[m][word], weights[m], v.at[0], v.at[1]);
                    mma_f16(sums[m][word + 1], weights[m], v.at[2], v.at[3]);
                }
            }
        }
    }

    UNROLL for (int r = 0; r < 2 * M; r++) {
        int query = first + 8 * r + line;
        float weight = over_lanes<Sum, 1, 4>(total[r]), scale = 1 / weight;
        if (query >= tile.queries) continue;
        Rows to = out;
        u64 index = tile.place(query, kv_head, group, group * kv_heads);
        if (tile.parts > 1) {
            float* unfinished = partial(partials, tile.slot, kv_head, kv_heads, query);
            if (lane % 4 == 0) unfinished[HEAD_DIM] = highest[r], unfinished[HEAD_DIM + 1] = weight;
            to = Rows{(u64)unfinished | 1}, index = 0, scale = 1;
        }
        UNROLL for (int word = 0; word < HEAD_WORDS; word++) {
            const float(&four)[4] = sums[r / 2][word];
            to.set_pair(index + word * 8 + lane % 4 * 2, four[r % 2 * 2] * scale, four[r % 2 * 2 + 1] * scale);
        }
    }
}

KERNEL(attend_narrow, 32)(ATTENTION_PARAMETERS) {
    attend_on_tensor_cores<1, NARROW_QUERIES / 16, NARROW_KEYS, NARROW_STAGES>(qkv, tiles, blocks, kv,
                                                                      group, kv_heads, partials, out, focus);
}

KERNEL(attend_wide, 128)(ATTENTION_PARAMETERS) {
    attend_on_tensor_cores<4, WIDE_QUERIES / 64, WIDE_KEYS, WIDE_STAGES>(qkv, tiles, blocks, kv, group,
                                                                      kv_heads, partials, out, focus);
}

#endif
