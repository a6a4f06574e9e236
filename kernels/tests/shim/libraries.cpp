// The functions of the vendors' six libraries that Roundhouse calls. Tests link this one file under
// the name of each library that they want to be installed. SHIM_ARCHITECTURE is the device's.

#include "device.h"

// A function that CUDA and HIP differ in by name alone.
#define BOTH(cuda, hip, ...) \
    int cuda __VA_ARGS__     \
    int hip __VA_ARGS__

static int shared_limit() { return setting("SHIM_ARCHITECTURE", "90") == "90" ? 227 << 10 : 99 << 10; }
static const char* message(int status) {
    return status == NO_MEMORY ? "out of memory"
           : status == FAULT ? "an illegal memory access was encountered" : "invalid call";
}
constexpr int MULTIPROCESSORS = 6;

struct LaunchAttribute {
    enum { CLUSTER = 4, EARLY_START = 6 } id;
    alignas(8) unsigned value[16];
};

struct LaunchConfig {
    unsigned grid[3], block[3], shared_bytes;
    Stream* stream;
    const LaunchAttribute* attributes;
    unsigned attribute_count;
};

struct Operation {
    int transposed = 0;
};

struct Blas : Resource {
    Stream* stream;
};

struct Heuristic {
    u64 algorithm[8], workspace;
    int state;
};

extern "C" {

BOTH(cuInit, hipInit, (unsigned) { return std::stoi(setting("SHIM_INIT_STATUS", "0")); })
BOTH(cuDeviceGetCount, hipGetDeviceCount, (int* count) { return *count = devices.size(), OK; })
BOTH(cuMemGetInfo_v2, hipMemGetInfo, (size_t* free, size_t*) { return *free = current().free_bytes(), OK; })
BOTH(cuMemAlloc_v2, hipMalloc, (char** out, size_t bytes) { return allocate(out, bytes, false); })
BOTH(cuMemHostAlloc, hipHostMalloc, (char** out, size_t bytes, unsigned) { return allocate(out, bytes, true); })
BOTH(cuMemFree_v2, hipFree, (char* address) { return release(address, false); })
BOTH(cuMemFreeHost, hipHostFree, (char* address) { return release(address, true); })
BOTH(cuStreamCreate, hipStreamCreateWithFlags, (Stream** out, unsigned) { return *out = new Stream, OK; })
BOTH(cuStreamSynchronize, hipStreamSynchronize, (Stream* stream) { return stream->run_until(-1); })
BOTH(cuStreamDestroy_v2, hipStreamDestroy, (Stream* stream) { return delete checked(stream), OK; })
BOTH(cuEventCreate, hipEventCreateWithFlags, (Event** out, unsigned) { return *out = new Event, OK; })
BOTH(cuEventRecord, hipEventRecord, (Event* event, Stream* on) {
    return checked(event)->stream = checked(on), event->count = on->done + on->waiting.size(), OK;
})
BOTH(cuEventSynchronize, hipEventSynchronize, (Event* event) {
    return checked(event)->stream ? event->stream->run_until(event->count) : OK;
})
BOTH(cuEventDestroy_v2, hipEventDestroy, (Event* event) { return delete checked(event), OK; })
BOTH(cuModuleLoadData, hipModuleLoadData, (Module** module, const char* image) { return load(module, image); })
BOTH(cuModuleGetFunction, hipModuleGetFunction, (Function** out, Module* module, const char* name) {
    return find(out, module, name);
})
BOTH(cuModuleUnload, hipModuleUnload, (Module* module) {
    return dlclose(checked(module)->library), delete module, OK;
})
BOTH(cuStreamBeginCapture_v2, hipStreamBeginCapture, (Stream* stream, int) { return stream->begin_capture(); })
BOTH(cuGraphInstantiateWithFlags, hipGraphInstantiate, (Graph** out, Graph* graph) {
    if (capture_fails("instantiate")) return NO_MEMORY;
    if (is_wrong("graphs")) std::swap(graph->end()[-1], graph->end()[-2]);
    return *out = new Graph(*graph), OK;
})
BOTH(cuGraphDestroy, hipGraphDestroy, (Graph* graph) { return delete graph, OK; })
BOTH(cuGraphExecDestroy, hipGraphExecDestroy, (Graph* graph) { return delete checked(graph), OK; })

BOTH(cuGraphLaunch, hipGraphLaunch, (Graph* graph, Stream* stream) {
    graph->check();
    replays++;
    return stream->submit([graph] { for (Work& work : *graph) work(); });
})
__attribute__((destructor)) static void report() {
    fprintf(stderr, "shim: graphs replayed: %d, captures: %d, graphs left: %d, early launches: %d\n", replays.load(),
            captures.load(), graphs_alive.load(), early_launches.load());
}

BOTH(nvrtcVersion, hiprtcVersion, (int* major, int* minor) { return *major = 13, *minor = 0, OK; })
BOTH(nvrtcCreateProgram, hiprtcCreateProgram, (Program** out, const char* source) {
    return *out = new Program{source}, OK;
})
BOTH(nvrtcCompileProgram, hiprtcCompileProgram, (Program* program) { return program->compile(); })
BOTH(nvrtcGetProgramLogSize, hiprtcGetProgramLogSize, (Program*, size_t* size) { return *size = 1, OK; })
BOTH(nvrtcGetProgramLog, hiprtcGetProgramLog, (Program*, char* log) { return *log = 0, OK; })
BOTH(nvrtcGetCUBINSize, hiprtcGetCodeSize, (Program* program, size_t* size) {
    return *size = program->image.size(), OK;
})
BOTH(nvrtcGetCUBIN, hiprtcGetCode, (Program* program, char* out) { return program->image.copy(out, -1), OK; })
BOTH(nvrtcDestroyProgram, hiprtcDestroyProgram, (Program** program) { return delete *program, OK; })

int cuGetErrorString(int status, const char** out) { return *out = message(status), OK; }
int cuDriverGetVersion(int* version) { return *version = std::stoi(setting("SHIM_DRIVER", "13000")), OK; }
int cuDeviceGet(int* device, int index) { return *device = index, OK; }
int cuDeviceGetName(char* name, int, int) { return strcpy(name, "Shim"), OK; }
int cuDevicePrimaryCtxRetain(Device** context, int index) { return *context = &devices.at(index), OK; }
int cuDevicePrimaryCtxRelease_v2(int) { return OK; }
int cuCtxSetCurrent(Device* context) { return bound = context, OK; }
int cuMemcpyAsync(char* to, const char* from, size_t bytes, Stream* stream) { return copy(to, from, bytes, stream); }

int cuStreamEndCapture(Stream* stream, Graph** out) {
    Status status = stream->end_capture(out);
    return stream->is_invalidated = false, status;
}

int cuDeviceGetAttribute(int* value, int attribute, int) {
    int architecture = std::stoi(setting("SHIM_ARCHITECTURE", "90"));
    std::map<int, int> values = {{16, MULTIPROCESSORS}, {18, std::stoi(setting("SHIM_INTEGRATED", "0"))},
                                 {75, architecture / 10}, {76, architecture % 10}, {97, shared_limit()}};
    return *value = values.at(attribute), OK;
}

int cuFuncSetAttribute(Function* function, int attribute, int value) {
    if (attribute == 8) function->shared_limit = value;
    return value <= shared_limit() ? OK : INVALID;
}

// The multiprocessors form two groups, and a cluster lies within one.
int cuOccupancyMaxActiveClusters(int* count, Function* function, const LaunchConfig* config) {
    if (config->attribute_count != 1 || config->attributes[0].id != LaunchAttribute::CLUSTER) return INVALID;
    int blocks_in_group = MULTIPROCESSORS / 2 * (shared_limit() / config->shared_bytes);
    return function->check(), *count = 2 * (blocks_in_group / config->attributes[0].value[1]), OK;
}

int cuLaunchKernelEx(const LaunchConfig* config, Function* function, u64** arguments, void**) {
    static std::atomic<int> unlucky;
    Grid grid = {config->grid[0], config->grid[1]};
    bool is_early = false;
    for (unsigned i = 0; i < config->attribute_count; i++) {
        const auto& [id, value] = config->attributes[i];
        is_early |= id == LaunchAttribute::EARLY_START;
        if (id != LaunchAttribute::CLUSTER) continue;
        bool is_along_y = value[0] == 1 && value[1] == grid.y && value[2] == 1;
        if (!is_along_y || grid.y > 8 || setting("SHIM_ARCHITECTURE", "90") != "90") return INVALID;
        grid.clustered = true;
    }
    Status status = launch(function, grid, config->block[0], config->shared_bytes, config->stream, arguments);
    early_launches += is_early;
    if (is_early && is_wrong("early") && ++unlucky % 47 == 0) config->stream->overtake();
    return status;
}

size_t cublasLtGetVersion() { return std::stoi(setting("SHIM_CUBLASLT", "130000")); }
int cublasLtCreate(Resource** handle) { return *handle = new Resource, OK; }
int cublasLtDestroy(Resource* handle) { return delete checked(handle), OK; }
int cublasLtMatmulPreferenceCreate(void** preference) { return *preference = &mutex, OK; }
int cublasLtMatmulPreferenceSetAttribute(void*, int attribute, const void*, size_t size) {
    return size == std::map<int, size_t>{{1, 8}, {3, 4}}.at(attribute) ? OK : 7;
}
int cublasLtMatmulPreferenceDestroy(void*) { return OK; }
int cublasLtMatrixLayoutCreate(Layout** out, Format format, long rows, long columns, long stride) {
    return *out = new Layout{format, rows, columns, stride}, OK;
}
int cublasLtMatrixLayoutDestroy(Layout* layout) { return delete layout, OK; }
int cublasLtMatmulDescCreate(Operation** out, int, int) { return *out = new Operation, OK; }
int cublasLtMatmulDescDestroy(Operation* operation) { return delete operation, OK; }
int cublasLtMatmulDescSetAttribute(Operation* operation, int attribute, const int* value, size_t size) {
    return attribute == 3 && size == 4 ? (operation->transposed = *value, OK) : 7;
}
int cublasLtMatmulAlgoGetHeuristic(Resource* handle, Operation*, Layout*, Layout*, Layout*, Layout*, void*, int,
                                   Heuristic* out, int* count) {
    return handle->check(), *out = {}, *count = 1, OK;
}
int cublasLtMatmul(Resource* handle, Operation* operation, const float* alpha, const void* a, Layout* la,
                   const void* b, Layout* lb,
                   const float* beta, const void*, Layout*, void* d, Layout* ld, void*, void* workspace, size_t,
                   Stream* stream) {
    handle->check();
    check_address(workspace);
    bool plain = operation->transposed == 1 && *alpha == 1 && *beta == 0;
    return plain && multiply(a, *la, b, *lb, d, *ld, stream) == OK ? 0 : 7;
}

const char* hipGetErrorString(int status) { return message(status); }
int hipRuntimeGetVersion(int* version) { return *version = 60300000, OK; }
int hipSetDevice(int index) { return bound = &devices.at(index), OK; }
// A stream whose capture was invalidated stays so.
int hipStreamEndCapture(Stream* stream, Graph** out) { return stream->end_capture(out); }
int hipMemcpyAsync(char* to, const char* from, size_t bytes, int, Stream* stream) {
    return copy(to, from, bytes, stream);
}

int hipGetDevicePropertiesR0600(char* properties, int) {
    strcpy(properties, "Shim");
    strcpy(properties + 1160, setting("SHIM_ARCHITECTURE", "gfx942:sramecc+:xnack-").c_str());
    return OK;
}

int hipDeviceGetAttribute(int* value, int attribute, int) {
    return *value = std::map<int, int>{{16, 0}, {63, MULTIPROCESSORS}, {87, 64}}.at(attribute), OK;
}

int hipModuleLaunchKernel(Function* function, unsigned x, unsigned y, unsigned, unsigned threads, unsigned, unsigned,
                          unsigned shared_bytes, Stream* stream, u64** arguments, void**) {
    return launch(function, {x, y}, threads, shared_bytes, stream, arguments);
}

int hipblasCreate(Blas** handle) { return *handle = new Blas, OK; }
int hipblasDestroy(Blas* handle) { return delete checked(handle), OK; }
int hipblasSetStream(Blas* handle, Stream* stream) { return checked(handle)->stream = checked(stream), OK; }
int hipblasGemmEx(Blas* handle, int op_a, int op_b, int m, int n, int k, const float* alpha,
                  const void* a, Format fa, int lda,
                  const void* b, Format fb, int ldb, const float* beta, void* c, Format fc, int ldc, int, int) {
    if (op_a != 112 || op_b != 111 || *alpha != 1 || *beta != 0 || checked(handle)->stream->capture) return INVALID;
    return multiply(a, {fa, k, m, lda}, b, {fb, k, n, ldb}, c, {fc, m, n, ldc}, handle->stream);
}
}
