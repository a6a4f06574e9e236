// Runs a GPU kernel on one CPU thread, with a fiber for each of the kernel's threads. x86-64 only.
//
// A warp runs as far as it can before the next one starts, and the order of warps and of blocks turns
// round with each launch, so that a missing barrier gives a wrong result.

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include <utility>

namespace shim {

struct Index {
    unsigned x, y;
};

struct Grid {
    unsigned x, y;
    // Whether the blocks along y are a cluster.
    bool clustered;
};

// An operation of a whole warp: it is given what each lane passed.
using Collective = void (*)(void** lanes);

struct Copy {
    void* to;
    const void* from;
    int group;
};

// A product of a warpgroup that has been started. The first operand is in `a`, or else at `a_address`.
struct GroupProduct {
    float (*sums)[4];
    unsigned a[4], a_address, b_address;
    int width, group;
    bool is_bf16, a_in_panel, b_as_rows;
};

struct Fiber {
    void* stack_pointer;
    enum { READY, AT_BARRIER, AT_CLUSTER_BARRIER, DONE } state;
    Collective collective;
    bool has_awaited_previous;
    int copies, groups, products, product_groups;
    Copy pending[256];
    GroupProduct started[32];
    alignas(16) char stack[32 << 10];
};

constexpr unsigned MAX_CLUSTER = 8, MAX_FIBERS = 2048;
// Those of a whole cluster, and of its block that is running.
static Fiber all_fibers[MAX_FIBERS], *fibers, *current;
static void *scheduler, *operands[WARP];
static void (*body)();
static Index thread_index, block_index, block_size, grid_size;
static char *cluster_shared[MAX_CLUSTER], *shared, *shared_end;
static bool any_has_awaited_previous;

static void require(bool condition, const char* rule) {
    if (!condition) fprintf(stderr, "shim: %s\n", rule), abort();
}

extern "C" void shim_switch(void** from, void* to);
asm(".text\n.hidden shim_switch\nshim_switch:\n"
    "push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15\n"
    "mov %rsp, (%rdi); mov %rsi, %rsp\n"
    "pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp\n"
    "pop %rax; jmp *%rax\n");

static void yield() { shim_switch(&current->stack_pointer, scheduler); }

static void together(Collective collective, void* own) {
    current->collective = collective;
    operands[thread_index.x % WARP] = own;
    yield();
}

static void start() {
    body();
    require(current->copies == 0 && current->products == 0, "a thread ended with work under way");
    current->state = Fiber::DONE;
    yield();
}

// False once the warp has ended, or waits for its cluster.
static bool run_to_barrier(unsigned first) {
    for (;;) {
        int waiting = 0, alive = 0;
        for (thread_index.x = first; thread_index.x < first + WARP; thread_index.x++) {
            current = &fibers[thread_index.x];
            if (current->state >= Fiber::AT_CLUSTER_BARRIER) continue;
            current->state = Fiber::READY;
            shim_switch(&scheduler, current->stack_pointer);
            waiting += current->state == Fiber::READY && current->collective == fibers[first].collective;
            alive += current->state < Fiber::AT_CLUSTER_BARRIER;
            require(current->state != Fiber::READY || waiting == thread_index.x - first + 1, "a warp has diverged");
        }
        if (waiting == 0) return alive > 0;
        require(waiting == WARP, "a warp has diverged");
        fibers[first].collective(operands);
    }
}

static void reset(Fiber& fiber) {
    void** top = (void**)(fiber.stack + sizeof fiber.stack);
    top[-2] = (void*)start;
    fiber.stack_pointer = top - 8;
    fiber.state = Fiber::READY, fiber.has_awaited_previous = false;
    fiber.copies = fiber.groups = fiber.products = fiber.product_groups = 0;
}

// Runs a block until it ends, which spoils its shared memory, or waits for its cluster. True if it waits.
static bool run_block(unsigned rank, unsigned shared_bytes, bool backwards) {
    unsigned threads = block_size.x, waiting = 0, awaited = 0;
    fibers = all_fibers + rank * threads, shared = cluster_shared[rank], shared_end = shared + shared_bytes;
    for (bool alive = true; alive;) {
        alive = false;
        for (unsigned first = 0; first < threads; first += WARP) {
            alive |= run_to_barrier(backwards ? threads - WARP - first : first);
        }
    }
    for (Fiber* fiber = fibers; fiber < fibers + threads; fiber++) {
        awaited += fiber->has_awaited_previous;
        if (fiber->state == Fiber::AT_CLUSTER_BARRIER) fiber->state = Fiber::READY, waiting++;
    }
    require(awaited % threads == 0, "only some threads of a block waited for the previous kernel");
    require(waiting % threads == 0, "only some threads of a block waited for their cluster");
    any_has_awaited_previous |= awaited > 0;
    if (waiting == 0) memset(shared, 0xff, shared_bytes);
    return waiting > 0;
}

static void run(Grid grid, unsigned threads, unsigned shared_bytes) {
    static bool backwards;
    backwards = !backwards;
    unsigned cluster = grid.clustered ? grid.y : 1, clusters = grid.x * grid.y / cluster;
    require(threads % WARP == 0 && threads <= 1024 && grid.y <= 65535, "the launch is too large");
    require(cluster * threads <= MAX_FIBERS, "the cluster is too large");
    grid_size = {grid.x, grid.y}, block_size = {threads, 1}, any_has_awaited_previous = false;
    for (unsigned rank = 0; rank < cluster; rank++) {
        cluster_shared[rank] = (char*)memset(aligned_alloc(16, shared_bytes + 16), 0xff, shared_bytes);
    }
    for (unsigned i = 0; i < clusters; i++) {
        unsigned index = backwards ? clusters - 1 - i : i;
        for (unsigned fiber = 0; fiber < cluster * threads; fiber++) reset(all_fibers[fiber]);
        for (unsigned waiting = cluster; waiting > 0;) {
            waiting = 0;
            for (unsigned turn = 0; turn < cluster; turn++) {
                unsigned rank = backwards ? cluster - 1 - turn : turn;
                block_index = {index % grid.x, index / grid.x + rank};
                waiting += run_block(rank, shared_bytes, backwards);
            }
            require(waiting % cluster == 0, "only some blocks of a cluster came to its barrier");
        }
    }
    // A kernel counts as ended only once the one before it has.
    require(any_has_awaited_previous, "a kernel ended without waiting for the previous kernel");
    for (unsigned rank = 0; rank < cluster; rank++) free(cluster_shared[rank]);
}

template <class... P, size_t... I>
static void call(void (*kernel)(P...), const unsigned long long* arguments, std::index_sequence<I...>) {
    kernel(*(const P*)&arguments[I]...);
}

template <class... P> constexpr size_t arity(void (*)(P...)) { return sizeof...(P); }

template <auto KERNEL> void launch(Grid grid, unsigned threads, unsigned shared_bytes,
                                   const unsigned long long* given, size_t count) {
    static const unsigned long long* arguments;
    require(count == arity(KERNEL), "a kernel was given the wrong number of arguments");
    arguments = given;
    body = [] { call(KERNEL, arguments, std::make_index_sequence<arity(KERNEL)>()); };
    run(grid, threads, shared_bytes);
}

}  // namespace shim

#define EXPORT(name) extern "C" { auto launch_##name = shim::launch<name>; }
