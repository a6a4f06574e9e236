// Attention on tensor cores, over the pool and the tiles of `attention.cu`.

// The words of a query and of a line in shared memory, in whole panels.
constexpr int QUERY_PITCH = (HEAD_WORDS + 7) / 8 * 8, LINE_PITCH = (LINE_WORDS + 7) / 8 * 8;

// The even or the odd bytes of a word as two float16, in units of CODE_UNIT. A byte goes into the low bits of
// 1,024, since converting an integer is slow.
constexpr float CODE_UNIT = 64;
DEVICE u32 widen_codes(u32 four, int odd) {
    return multiply_add<false>(mask_xor(four >> 8 * odd, 0x00ff00ffu, 0x64806480u), 0x24002400u, 0xcc80cc80u);
}

// Each of WARPS warps takes 16 * M queries, while KEYS keys and values at a time pass through shared memory.
// Of every 16 queries, a lane holds sums for those numbered `line` and `line + 8`. With GROUPS, each four
// warps multiply together.
template <int WARPS, int M, int KEYS, int STAGES, bool GROUPS> struct Flash {
    static constexpr int THREADS = 32 * WARPS, QUERIES = WARPS * M * 16, STAGE_WORDS = 2 * KEYS * LINE_PITCH;

    // The tile is read again where it is needed: registers are scarce.
    const Tile& tile;
    int group, kv_heads;
    AttentionParams params;
    float sums[M][HEAD_WORDS][4] = {}, highest[2 * M] = {}, total[2 * M] = {};

    static DEVICE int lane() { return threadIdx.x % 32; }
    static DEVICE int first_query() { return threadIdx.x / 32 * M * 16; }
    static DEVICE Words* queries() { return dynamic_shared(); }
    static DEVICE Words* keys(int stage) { return queries() + QUERIES * QUERY_PITCH + stage * STAGE_WORDS; }
    static DEVICE Words* values(int stage) { return keys(stage) + KEYS * LINE_PITCH; }
    // With EIGHT_BIT: those of the keys, then those of the values.
    static DEVICE float* scales(int stage) { return (float*)keys(STAGES) + stage * 2 * KEYS; }

    DEVICE int kv_head() const { return blockIdx.x % kv_heads; }

    // Copies a page to a stage's lines from `first_line` on. Those beyond `stored_lines` become zeros.
    DEVICE void fetch_page(const Words* page, int stage, int first_line, int stored_lines) const {
        int own_line = threadIdx.x % THREADS / 8, own_word = threadIdx.x % 8;
        u32 own_place = own_line / 16 * KEYS * LINE_PITCH + in_panels(KEYS, own_line % 16, own_word);
        const Words* from = page + own_line * LINE_WORDS + own_word;
        UNROLL for (int line = 0; line < 32; line += THREADS / 8) {
            UNROLL for (int word = 0; word < LINE_WORDS; word += 8) {
                if (word + own_word >= LINE_WORDS) continue;
                Words* to = line < 16 ? keys(stage) : values(stage);
                to += further(own_place, KEYS, first_line + line % 16, word);
                copy_async(to, from + line * LINE_WORDS + word, line % 16 < stored_lines - own_line % 16);
            }
        }
        if (EIGHT_BIT && threadIdx.x < 8) {
            Words* to = (Words*)(scales(stage) + threadIdx.x / 4 * KEYS + first_line) + threadIdx.x % 4;
            copy_async(to, page + PAGE_WORDS + threadIdx.x, true);
        }
    }

    // The queries beyond the tile's last repeat it, so that no load waits for a branch.
    DEVICE void load_queries(Rows qkv) const {
        constexpr int WORDS = QUERIES * HEAD_WORDS, AT_ONCE = 8;
        const Tile own = tile;
        for (int first = threadIdx.x; first < WORDS; first += AT_ONCE * THREADS) {
            u64 indices[AT_ONCE];
            UNROLL for (int i = 0; i < AT_ONCE; i++) {
                int item = first + i * THREADS, query = min(item / HEAD_WORDS, own.queries - 1);
                indices[i] = own.place(query, kv_head(), group, (group + 2) * kv_heads) + item % HEAD_WORDS * 8;
            }
            float q[AT_ONCE][8];
            qkv.load_each(indices, q);
            UNROLL for (int i = 0; i < AT_ONCE; i++) {
                int item = first + i * THREADS;
                UNROLL for (int j = 0; j < 8; j++) q[i][j] *= params.scale();
                u32 place = in_panels(QUERIES, item / HEAD_WORDS, item % HEAD_WORDS);
                if (item < WORDS) queries()[place] = pack<false>(q[i]);
            }
        }
    }

    // Calls `visit` with each of the two scores that this lane has of a query and eight keys, and its key.
    template <class Visit> static DEVICE void each_score(float (&scores)[M][KEYS / 8][4], int r, Visit visit) {
        UNROLL for (int j = 0; j < KEYS / 4; j++) visit(scores[r / 2][j / 2][r % 2 * 2 + j % 2], j / 2 * 8 + j % 2);
    }

    DEVICE void score(int stage, float (&scores)[M][KEYS / 8][4]) const {
        if constexpr (GROUPS) {
            u32 warpgroup = own_warpgroup();
            pin_sums(scores[0]);
            begin_products();
            UNROLL for (int word = 0; word < HEAD_WORDS; word += 2) {
                u32 q = panel_address(queries()) + warpgroup * 64 * 8 + in_panels(QUERIES, 0, word);
                group_product_of_panels<KEYS>(scores[0], q, panel_address(keys(stage)) + in_panels(KEYS, 0, word));
            }
            commit_products();
            return;
        }
        // A pass takes two words of a line: 16 values, or 16 from each half of the head.
        UNROLL for (int word = 0; word < LINE_WORDS; word += 2) {
            constexpr int HALVES = EIGHT_BIT ? 2 : 1;
            Words q[HALVES][M];
            UNROLL for (int i = 0; i < HALVES * M; i++) {
                int query = first_query() + lane() % 16, second = lane() / 16;
                int in_half = min(word + i / M, LINE_WORDS - 1);
                u32 place = EIGHT_BIT ? in_panels(QUERIES, query, in_half + second * LINE_WORDS)
                                      : further(in_panels(QUERIES, query, second), QUERIES, 0, word);
                q[i / M][i % M] = load_matrices(queries() + further(place, QUERIES, i % M * 16, 0));
            }
            UNROLL for (int n = 0; n < KEYS / 8; n += 2) {
                u32 own = in_panels(KEYS, lane() / 16 * 8 + lane() % 8, lane() / 8 % 2);
                Words k = load_matrices(keys(stage) + further(own, KEYS, n * 8, word));
                UNROLL for (int i = 0; i < 2 * HALVES; i++) {
                    int eight = i % 2, second = i / 2;
                    if (word + second == LINE_WORDS) continue;
                    u32 b0 = EIGHT_BIT ? widen_codes(k.at[2 * eight + second], 0) : k.at[2 * eight];
                    u32 b1 = EIGHT_BIT ? widen_codes(k.at[2 * eight + second], 1) : k.at[2 * eight + 1];
                    UNROLL for (int m = 0; m < M; m++) mma_f16(scores[m][n + eight], q[second][m], b0, b1);
                }
            }
        }
        if (EIGHT_BIT) {
            const float* own = scales(stage) + lane() % 4 * 2;
            UNROLL for (int r = 0; r < 2 * M; r++) {
                each_score(scores, r, [&](float& x, int key) { x *= own[key] * CODE_UNIT; });
            }
        }
    }

    // Hides the keys from `start` on that lie after a query, or before its window. Every query sees those from
    // `window_start` to `seen_by_all`.
    DEVICE void mask(int start, int window_start, int seen_by_all, float (&scores)[M][KEYS / 8][4]) const {
        int own_start = start + lane() % 4 * 2, query = first_query() + lane() / 4;
        if (start + KEYS - 1 > seen_by_all) {
            UNROLL for (int r = 0; r < 2 * M; r++) {
                int last = tile.last_key(query + 8 * r, group) - own_start;
                each_score(scores, r, [&](float& x, int key) { x = key > last ? MINUS_INFINITY : x; });
            }
        }
        if (start < window_start) {
            UNROLL for (int r = 0; r < 2 * M; r++) {
                int first = max(tile.first_seen(query + 8 * r, group, params), 0) - own_start;
                each_score(scores, r, [&](float& x, int key) { x = key < first ? MINUS_INFINITY : x; });
            }
        }
    }

    // Turns scores into weights, relative to the highest score so far.
    DEVICE void soften(float (&scores)[M][KEYS / 8][4]) {
        UNROLL for (int r = 0; r < 2 * M; r++) {
            float high = highest[r];
            each_score(scores, r, [&](float& x, int) { high = fmaxf(high, x); });
            high = over_lanes<Max, 1, 4>(high);
            float kept = power_of_two(highest[r] - high), sum = total[r] * kept;
            each_score(scores, r, [&](float& x, int) { sum += x = power_of_two(x - high); });
            highest[r] = high, total[r] = sum;
            UNROLL for (int j = 0; j < 2 * HEAD_WORDS; j++) sums[r / 2][j / 2][r % 2 * 2 + j % 2] *= kept;
        }
    }

    // Two tiles of results lie in the lanes just as one first operand does.
    static DEVICE Words as_operand(const float (&tiles)[KEYS / 8][4], int n) {
        Words a;
        UNROLL for (int j = 0; j < 4; j++) {
            const float(&four)[4] = tiles[n + j / 2];
            a.at[j] = pack_f16(four[j % 2 * 2], four[j % 2 * 2 + 1]);
        }
        return a;
    }

    // `stored` of the stage's lines have been written, and the others' scales may be anything.
    DEVICE void add_values(int stage, int stored, float (&weights)[M][KEYS / 8][4]) {
        if constexpr (GROUPS) {
            Words a[KEYS / 16];
            UNROLL for (int n = 0; n < KEYS / 16; n++) a[n] = as_operand(weights[0], 2 * n);
            pin_sums(sums[0]);
            begin_products();
            UNROLL for (int n = 0; n < KEYS / 16; n++) {
                UNROLL for (int word = 0; word < HEAD_WORDS; word += 8) {
                    u32 v = panel_address(values(stage)) + in_panels(KEYS, 16 * n, word);
                    group_product_of_rows(sums[0] + word, a[n], v);
                }
            }
            commit_products();
            await_products<0>();
            return pin_sums(sums[0]);
        }
        if (EIGHT_BIT) {
            const float* own = scales(stage) + KEYS + lane() % 4 * 2;
            stored -= lane() % 4 * 2;
            UNROLL for (int r = 0; r < 2 * M; r++) {
                each_score(weights, r, [&](float& x, int key) { x *= key < stored ? own[key] * CODE_UNIT : 0; });
            }
        }
        UNROLL for (int n = 0; n < KEYS / 8; n += 2) {
            Words a[M];
            UNROLL for (int m = 0; m < M; m++) a[m] = as_operand(weights[m], n);
            UNROLL for (int word = 0; word < LINE_WORDS; word += 2) {
                u32 own = in_panels(KEYS, lane() % 16, lane() / 16);
                Words v = load_transposed(values(stage) + further(own, KEYS, n * 8, word));
                UNROLL for (int i = 0; i < (EIGHT_BIT ? 4 : 2); i++) {
                    int second = i % 2, half = i / 2, to = half * LINE_WORDS + word + second;
                    if (word + second == LINE_WORDS) continue;
                    u32 b0 = EIGHT_BIT ? widen_codes(v.at[2 * second], half) : v.at[2 * second];
                    u32 b1 = EIGHT_BIT ? widen_codes(v.at[2 * second + 1], half) : v.at[2 * second + 1];
                    UNROLL for (int m = 0; m < M; m++) mma_f16(sums[m][to], a[m], b0, b1);
                }
            }
        }
    }

    DEVICE void write(float* partials, Rows out, const float* sinks) const {
        UNROLL for (int r = 0; r < 2 * M; r++) {
            int query = first_query() + 8 * r + lane() / 4;
            float weight = over_lanes<Sum, 1, 4>(total[r]);
            if (query >= tile.queries) continue;
            float scale = 1 / (weight + sunk(sinks, tile, query, kv_head(), group, highest[r]));
            Rows to = out;
            u64 index = tile.place(query, kv_head(), group, group * kv_heads);
            if (tile.parts > 1) {
                float* unfinished = partial(partials, tile.slot, kv_head(), kv_heads, query);
                if (lane() % 4 == 0) unfinished[HEAD_DIM] = highest[r], unfinished[HEAD_DIM + 1] = weight;
                to = Rows{(u64)unfinished | 1}, index = 0, scale = 1;
            }
            UNROLL for (int word = 0; word < HEAD_WORDS; word++) {
                const float(&four)[4] = sums[r / 2][word];
                to.set_pair(index + word * 8 + lane() % 4 * 2, four[r % 2 * 2] * scale, four[r % 2 * 2 + 1] * scale);
            }
        }
    }

    DEVICE void run(Rows qkv, const u32* blocks, const Words* kv, float* partials, Rows out, const float* sinks) {
        let_next_start();
        const int first_key = tile.start(group, params), end_key = tile.end_key;
        // A tile of padding makes room at once. There is always another that waits for the kernel before.
        if (end_key == 0) return;
        blocks += tile.table, kv += kv_head() * STORED_WORDS;
        u32 next_blocks[KEYS / 16];
        auto look_up = [&](int start) {
            UNROLL for (int i = 0; i < KEYS / 16; i++) {
                next_blocks[i] = blocks[(u32)min(start + 16 * i, end_key - 1) / 16];
            }
        };
        auto fetch = [&](int stage, int start) {
            UNROLL for (int line = 0; line < KEYS; line += 16) {
                const Words* page = kv + (u64)next_blocks[line / 16] * (u32)(kv_heads * STORED_WORDS);
                if (start < end_key) fetch_page(page, stage, line, end_key - start - line);
            }
            commit_copies();
        };
        auto fetch_first = [&](int stage) {
            look_up(first_key + stage * KEYS);
            fetch(stage, first_key + stage * KEYS);
        };
        // Earlier steps wrote the keys before the tile's position, so those need not wait for the kernel before.
        int fetched = 0, old_stages = min((tile.position - first_key) / KEYS, STAGES - 1);
        for (; fetched < old_stages; fetched++) fetch_first(fetched);
        int window_start = tile.first_seen(QUERIES - 1, group, params), seen_by_all = tile.last_key(0, group);
        await_previous();
        for (; fetched < STAGES - 1; fetched++) fetch_first(fetched);
        load_queries(qkv);
        UNROLL for (int r = 0; r < 2 * M; r++) highest[r] = NO_SCORE;

        int stage = 0, free_stage = STAGES - 1;
        _Pragma("unroll 1") for (int start = first_key; start < end_key; start += KEYS) {
            int ahead = start + (STAGES - 1) * KEYS;
            look_up(ahead);
            await_copies<STAGES - 2>();
            if constexpr (GROUPS) publish_panels();
            __syncthreads();
            float scores[M][KEYS / 8][4] = {};
            if (!GROUPS) fetch(free_stage, ahead);
            score(stage, scores);
            if constexpr (GROUPS) {
                fetch(free_stage, ahead);
                await_products<0>();
                pin_sums(scores[0]);
            }
            mask(start, window_start, seen_by_all, scores);
            soften(scores);
            add_values(stage, end_key - start, scores);
            free_stage = stage;
            stage = stage + 1 < STAGES ? stage + 1 : 0;
        }
        write(partials, out, sinks);
    }
};

// The host adds a line of this for each shape of block. BLOCKS of them share a multiprocessor.
#define FLASH(name, WARPS, M, KEYS, STAGES, GROUPS, BLOCKS)                                                   \
    KERNEL(name, 32 * WARPS, BLOCKS)(ATTENTION_PARAMETERS) {                                                  \
        Flash<WARPS, M, KEYS, STAGES, GROUPS> flash = {tiles[blockIdx.x / kv_heads], group, kv_heads, params}; \
        flash.run(qkv, blocks, kv, partials, out, sinks);                                                     \
    }
