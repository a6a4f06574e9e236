// What CUDA and HIP build into the language.

#include <math.h>

#include "numbers.h"
#include "threads.h"

#define __device__
#define __global__
#define __shared__ static
#define __launch_bounds__(...)
#define threadIdx shim::thread_index
#define blockIdx shim::block_index
#define blockDim shim::block_size
#define gridDim shim::grid_size

static int min(int a, int b) { return a < b ? a : b; }
static int max(int a, int b) { return a > b ? a : b; }
static float __uint_as_float(unsigned bits) { return __builtin_bit_cast(float, bits); }
static unsigned __float_as_uint(float x) { return __builtin_bit_cast(unsigned, x); }
static float __fdividef(float a, float b) { return a / b; }
static void __threadfence() {}

static void __syncthreads() {
    shim::current->state = shim::Fiber::AT_BARRIER;
    shim::yield();
}

static unsigned atomicInc(unsigned* counter, unsigned last) {
    return std::exchange(*counter, *counter >= last ? 0 : *counter + 1);
}

static unsigned atomicAdd(unsigned* counter, unsigned amount) { return std::exchange(*counter, *counter + amount); }

static unsigned __byte_perm(unsigned a, unsigned b, unsigned selector) {
    unsigned long long bytes = (unsigned long long)b << 32 | a, result = 0;
    for (int i = 0; i < 4; i++) result |= (bytes >> (selector >> 4 * i & 7) * 8 & 0xff) << 8 * i;
    return result;
}
