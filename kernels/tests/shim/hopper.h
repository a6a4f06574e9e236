// Takes the place of the kernels' hopper.h. Panels are read as the PTX manual describes a matrix in shared
// memory with a swizzle of 128 bytes. A product is done as late as the rules allow.

static void publish_panels() {}
static u32 own_warpgroup() { return threadIdx.x / 128; }
static void begin_products() {}
static void commit_products() { shim::current->product_groups++; }
template <int N> static void pin_sums(float (&)[N][4]) {}
static u32 panel_address(const Words* place) { return place - dynamic_shared(); }

// The swizzle is of the address: its bits 7 to 9 change its bits 4 to 6.
static u16 in_panel(u32 address, int row, int column) {
    u32 byte = address * 16 + row * 128 + column * 2;
    byte ^= byte >> 3 & 0x70;
    shim::require(shim::shared + byte < shim::shared_end, "a panel is outside shared memory");
    return *(const u16*)(shim::shared + byte);
}

static void finish(const shim::GroupProduct& product) {
    shim::together([](void** all) {
        const shim::GroupProduct** lanes = (const shim::GroupProduct**)all;
        const shim::GroupProduct& first = *lanes[0];
        auto widen = first.is_bf16 ? widen_bf16 : widen_f16;
        // The scheduler has just passed this warp's last thread.
        int warp = (threadIdx.x - 1) / 32 % 4;
        float a[16][16], b[16];
        for (int row = 0; row < 16; row++) {
            for (int k = 0; k < 16; k++) {
                u32 pair = lanes[row % 8 * 4 + k % 8 / 2]->a[row / 8 + k / 8 * 2];
                u16 bits = first.a_in_panel ? in_panel(first.a_address, 16 * warp + row, k) : pair >> k % 2 * 16;
                a[row][k] = widen(bits);
            }
        }
        for (int n = 0; n < first.width; n++) {
            for (int k = 0; k < 16; k++) {
                b[k] = widen(first.b_as_rows ? in_panel(first.b_address, k, n) : in_panel(first.b_address, n, k));
            }
            for (int row = 0; row < 16; row++) {
                float sum = 0;
                for (int k = 0; k < 16; k++) sum += a[row][k] * b[k];
                lanes[row % 8 * 4 + n % 8 / 2]->sums[n / 8][row / 8 * 2 + n % 2] += sum;
            }
        }
    }, (void*)&product);
}

template <int PENDING> static void await_products() {
    shim::Fiber& self = *shim::current;
    int kept = 0;
    for (int i = 0; i < self.products; i++) {
        if (self.started[i].group < self.product_groups - PENDING) finish(self.started[i]);
        else self.started[kept++] = self.started[i];
    }
    self.products = kept;
}

static void start_product(shim::GroupProduct product, const Words& a) {
    shim::Fiber& self = *shim::current;
    shim::require(blockDim.x % 128 == 0 && self.products < 32, "a product has no warpgroup, or is one too many");
    memcpy(product.a, a.at, sizeof a);
    product.group = self.product_groups;
    self.started[self.products++] = product;
}

template <int N> static void group_product(float (*c)[4], const Words& a, u32 b) {
    start_product({.sums = c, .b_address = b, .width = N, .is_bf16 = BF16}, a);
}

template <int N> static void group_product_of_panels(float (*c)[4], u32 a, u32 b) {
    start_product({.sums = c, .a_address = a, .b_address = b, .width = N, .a_in_panel = true}, {});
}

static void group_product_of_rows(float (*c)[4], const Words& a, u32 b) {
    start_product({.sums = c, .b_address = b, .width = 64, .b_as_rows = true}, a);
}

static void sync_cluster() {
    shim::current->state = shim::Fiber::AT_CLUSTER_BARRIER;
    shim::yield();
}

constexpr auto meet_cluster = sync_cluster;

static Words load_from_block(const Words* place, int block) {
    require_shared(place);
    return *(const Words*)(shim::cluster_shared[block] + ((const char*)place - shim::shared));
}
