// Hopper's own instructions: products of a whole warpgroup (four warps), and clusters of blocks.
//
// A warpgroup's product runs beside the threads that started it. Each warp supplies 16 rows of the first
// operand and gets 16 rows of sums, both laid out as for `mma`. The second operand lies in a panel.

#ifdef __CUDACC_RTC__

// Lets the tensor cores see what this thread has put in shared memory. A barrier must follow.
DEVICE void publish_panels() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// Through a shuffle, which tells the compiler that it is the same in the whole warp.
DEVICE u32 own_warpgroup() { return __shfl_sync(0xffffffffu, threadIdx.x / 128, 0); }

DEVICE void begin_products() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

DEVICE void commit_products() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int PENDING> DEVICE void await_products() {
    asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
}

// Keeps the compiler from moving a use of the sums across the start or the end of a product.
template <int N> DEVICE void pin_sums(float (&c)[N][4]) {
    UNROLL for (int i = 0; i < 4 * N; i++) asm volatile("" : "+f"(c[i / 4][i % 4])::"memory");
}

// A place in shared memory, counted in Words.
DEVICE u32 panel_address(const Words* place) { return shared_address(place) >> 4 & 0x3fff; }

// The address, 1,024 bytes from each eight rows to the next, and the swizzle of 128 bytes.
DEVICE u64 describe(u32 address) { return 0x4000004000000000ull | (address + 0x10000); }

#define SUMS_8(n) "+f"(c[n][0]), "+f"(c[n][1]), "+f"(c[n][2]), "+f"(c[n][3])
#define SUMS_16(n) SUMS_8(n), SUMS_8(n + 1)
#define SUMS_32(n) SUMS_16(n), SUMS_16(n + 2)
#define SUMS_64(n) SUMS_32(n), SUMS_32(n + 4)
#define SUMS_128(n) SUMS_64(n), SUMS_64(n + 8)
#define NAMES_8 "%0, %1, %2, %3"
#define NAMES_16 NAMES_8 ", %4, %5, %6, %7"
#define NAMES_32 NAMES_16 ", %8, %9, %10, %11, %12, %13, %14, %15"
#define NAMES_64 NAMES_32 ", %16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define NAMES_128                                                                               \
    NAMES_64 ", %32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47" \
             ", %48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
#define WGMMA(n, type, rest, ...)                                                                            \
    asm volatile("wgmma.mma_async.sync.aligned.m64n" #n "k16.f32." type "." type " {" NAMES_##n "}, " rest ";" \
                 : SUMS_##n(0)                                                                               \
                 : __VA_ARGS__)
#define FROM_REGISTERS "r"(a.at[0]), "r"(a.at[1]), "r"(a.at[2]), "r"(a.at[3]), "l"(describe(b))
#if BF16
#define NARROW_TYPE "bf16"
#else
#define NARROW_TYPE "f16"
#endif

// Adds `a` times the transpose of N rows of a panel. `b` is the address of two words in its first row.
template <int N> DEVICE void group_product(float (*c)[4], const Words& a, u32 b) {
    if constexpr (N == 8) WGMMA(8, NARROW_TYPE, "{%4, %5, %6, %7}, %8, 1, 1, 1, 0", FROM_REGISTERS);
    if constexpr (N == 16) WGMMA(16, NARROW_TYPE, "{%8, %9, %10, %11}, %12, 1, 1, 1, 0", FROM_REGISTERS);
    if constexpr (N == 32) WGMMA(32, NARROW_TYPE, "{%16, %17, %18, %19}, %20, 1, 1, 1, 0", FROM_REGISTERS);
    if constexpr (N == 64) WGMMA(64, NARROW_TYPE, "{%32, %33, %34, %35}, %36, 1, 1, 1, 0", FROM_REGISTERS);
    if constexpr (N == 128) WGMMA(128, NARROW_TYPE, "{%64, %65, %66, %67}, %68, 1, 1, 1, 0", FROM_REGISTERS);
}

// The same in float16, with `a` as 64 rows of a panel too.
template <int N> DEVICE void group_product_of_panels(float (*c)[4], u32 a, u32 b) {
    if constexpr (N == 64) WGMMA(64, "f16", "%32, %33, 1, 1, 1, 0, 0", "l"(describe(a)), "l"(describe(b)));
    if constexpr (N == 128) WGMMA(128, "f16", "%64, %65, 1, 1, 1, 0, 0", "l"(describe(a)), "l"(describe(b)));
}

// Adds `a` times 16 whole rows of a panel, not transposed, in float16.
DEVICE void group_product_of_rows(float (*c)[4], const Words& a, u32 b) {
    WGMMA(64, "f16", "{%32, %33, %34, %35}, %36, 1, 1, 1, 1", FROM_REGISTERS);
}

// A barrier for all threads of a cluster.
DEVICE void sync_cluster() { asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory"); }

// The same, without waiting until what a thread has written can be seen.
DEVICE void meet_cluster() { asm volatile("barrier.cluster.arrive.relaxed; barrier.cluster.wait;" ::: "memory"); }

// Reads what another block of the cluster has at this place in its shared memory.
DEVICE Words load_from_block(const Words* place, int block) {
    Words w;
    u32 address;
    asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(address) : "r"(shared_address(place)), "r"(block));
    asm volatile("ld.shared::cluster.v4.u32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(w.at[0]), "=r"(w.at[1]), "=r"(w.at[2]), "=r"(w.at[3])
                 : "r"(address)
                 : "memory");
    return w;
}

#endif
