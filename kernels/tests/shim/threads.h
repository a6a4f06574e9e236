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

// An operation of a whole warp: it is given what each lane passed.
using Collective = void (*)(void** lanes);

struct Copy {
    void* to;
    const void* from;
    int group;
};

struct Fiber {
    void* stack_pointer;
    enum { READY, AT_BARRIER, DONE } state;
    Collective collective;
    bool has_awaited_previous;
    int copies, groups;
    Copy pending[256];
    alignas(16) char stack[32 << 10];
};

static Fiber fibers[1024], *current;
static void *scheduler, *operands[WARP];
static void (*body)();
static Index thread_index, block_index, block_size, grid_size;
static char *shared, *shared_end;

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
    require(current->has_awaited_previous, "a thread ended without waiting for the previous kernel");
    current->state = Fiber::DONE;
    yield();
}

// False once the warp has ended.
static bool run_to_barrier(unsigned first) {
    for (;;) {
        int waiting = 0, alive = 0;
        for (thread_index.x = first; thread_index.x < first + WARP; thread_index.x++) {
            current = &fibers[thread_index.x];
            if (current->state == Fiber::DONE) continue;
            current->state = Fiber::READY;
            shim_switch(&scheduler, current->stack_pointer);
            waiting += current->state == Fiber::READY && current->collective == fibers[first].collective;
            alive += current->state != Fiber::DONE;
            require(current->state != Fiber::READY || waiting == thread_index.x - first + 1, "a warp has diverged");
        }
        if (waiting == 0) return alive > 0;
        require(waiting == WARP, "a warp has diverged");
        fibers[first].collective(operands);
    }
}

static void run(Index grid, unsigned threads, unsigned shared_bytes) {
    static bool backwards;
    backwards = !backwards;
    require(threads % WARP == 0 && threads <= 1024 && grid.y <= 65535, "the launch is too large");
    grid_size = grid, block_size = {threads, 1};
    shared = (char*)aligned_alloc(16, shared_bytes + 16), shared_end = shared + shared_bytes;
    for (unsigned i = 0, blocks = grid.x * grid.y; i < blocks; i++) {
        unsigned block = backwards ? blocks - 1 - i : i;
        block_index = {block % grid.x, block / grid.x};
        memset(shared, 0xff, shared_bytes);
        for (Fiber* fiber = fibers; fiber < fibers + threads; fiber++) {
            void** top = (void**)(fiber->stack + sizeof fiber->stack);
            top[-2] = (void*)start;
            fiber->stack_pointer = top - 8;
            fiber->state = Fiber::READY, fiber->has_awaited_previous = false, fiber->copies = fiber->groups = 0;
        }
        for (bool alive = true; alive;) {
            alive = false;
            for (unsigned first = 0; first < threads; first += WARP) {
                alive |= run_to_barrier(backwards ? threads - WARP - first : first);
            }
        }
    }
    free(shared);
}

template <class... P, size_t... I>
static void call(void (*kernel)(P...), const unsigned long long* arguments, std::index_sequence<I...>) {
    kernel(*(const P*)&arguments[I]...);
}

template <class... P> constexpr size_t arity(void (*)(P...)) { return sizeof...(P); }

template <auto KERNEL> void launch(Index grid, unsigned threads, unsigned shared_bytes,
                                   const unsigned long long* given, size_t count) {
    static const unsigned long long* arguments;
    require(count == arity(KERNEL), "a kernel was given the wrong number of arguments");
    arguments = given;
    body = [] { call(KERNEL, arguments, std::make_index_sequence<arity(KERNEL)>()); };
    run(grid, threads, shared_bytes);
}

}  // namespace shim

#define EXPORT(name) extern "C" { auto launch_##name = shim::launch<name>; }
