// A GPU made of the CPU, behind the vendors' interfaces in libraries.cpp.
//
// Work runs only once the host waits for it, and new memory holds NaN and ends at an unmapped page, so
// that a missing wait and a stray access both show. SHIM_MEMORY_MIB sets the memory's size, and
// SHIM_FAULT_AFTER the number of kernels after which the device fails. SHIM_CAPTURE_FAILS names the part of
// making a graph that fails: begin, launch, invalidate (a launch that spoils the capture) or instantiate.

#include <dlfcn.h>
#include <sys/mman.h>
#include <unistd.h>

#include <atomic>
#include <cmath>
#include <cstring>
#include <deque>
#include <fstream>
#include <functional>
#include <map>
#include <mutex>
#include <string>
#include <utility>
#include <vector>

#include "numbers.h"

using u64 = unsigned long long;
using Work = std::function<void()>;

// For tests, which have no other way to tell how kernels were launched.
static std::atomic<int> captures, graphs_alive, replays, early_launches;

struct Graph : std::vector<Work> {
    Graph() { graphs_alive++; }
    Graph(const Graph& other) : std::vector<Work>(other) { graphs_alive++; }
    ~Graph() { graphs_alive--; }
};

// CUDA and HIP number these alike.
enum Status { OK = 0, INVALID = 1, NO_MEMORY = 2, NOT_FOUND = 500, FAULT = 700, IN_CAPTURE = 900, INVALIDATED = 901 };
enum Format { F32 = 0, F16 = 2, BF16 = 14, FP8 = 28 };

static std::string setting(const char* name, const char* otherwise) { return getenv(name) ? getenv(name) : otherwise; }

static bool capture_fails(const char* part) { return setting("SHIM_CAPTURE_FAILS", "") == part; }

static std::recursive_mutex mutex;
static std::map<char*, size_t> allocations[2];
static size_t free_bytes = std::stoull(setting("SHIM_MEMORY_MIB", "4096")) << 20;
static long kernels_left = std::stol(setting("SHIM_FAULT_AFTER", "-1"));

struct Stream {
    std::deque<Work> waiting;
    u64 done = 0;
    Graph* capture = nullptr;
    bool is_invalidated = false;

    Status begin_capture() {
        captures++;
        if (capture || is_invalidated || capture_fails("begin")) return INVALID;
        return capture = new Graph, OK;
    }

    Status end_capture(Graph** out) {
        *out = std::exchange(capture, nullptr);
        if (is_invalidated) delete std::exchange(*out, nullptr);
        return is_invalidated ? INVALIDATED : OK;
    }

    Status submit(Work work) {
        std::lock_guard lock(mutex);
        if (capture && capture->size() == 3) {
            if (capture_fails("launch")) return INVALID;
            is_invalidated = capture_fails("invalidate");
        }
        if (is_invalidated) return INVALIDATED;
        if (capture) capture->push_back(work);
        else waiting.push_back(work);
        return OK;
    }

    Status run_until(u64 count) {
        std::lock_guard lock(mutex);
        if (capture) return IN_CAPTURE;
        for (; done < count && !waiting.empty(); done++) waiting.front()(), waiting.pop_front();
        return kernels_left == 0 ? FAULT : OK;
    }
};

struct Event {
    Stream* stream = nullptr;
    u64 count = 0;
};

static size_t round_up(size_t bytes, size_t unit) { return (bytes + unit - 1) / unit * unit; }

static Status allocate(char** out, size_t bytes, bool pinned) {
    std::lock_guard lock(mutex);
    if (bytes == 0) return INVALID;
    if (!pinned && bytes > free_bytes) return NO_MEMORY;
    size_t whole = round_up(bytes, 4096);
    char* start = (char*)mmap(nullptr, whole + 4096, PROT_READ | PROT_WRITE,
                              MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    mprotect(start + whole, 4096, PROT_NONE);
    *out = start + whole - round_up(bytes, 16);
    memset(*out, 0xff, std::min<size_t>(bytes, 16 << 20));
    allocations[pinned][*out] = bytes;
    if (!pinned) free_bytes -= bytes;
    return OK;
}

static Status release(char* address, bool pinned) {
    std::lock_guard lock(mutex);
    size_t bytes = allocations[pinned].at(address);
    allocations[pinned].erase(address);
    if (!pinned) free_bytes += bytes;
    munmap(address - (u64)address % 4096, round_up(bytes, 4096) + 4096);
    return OK;
}

static bool is_inside(const char* address, size_t bytes, bool pinned) {
    auto after = allocations[pinned].upper_bound((char*)address);
    return after != allocations[pinned].begin() && (--after, address + bytes <= after->first + after->second);
}

static Status copy(char* to, const char* from, size_t bytes, Stream* stream) {
    std::lock_guard lock(mutex);
    auto goes = [&](bool up) { return is_inside(from, bytes, up) && is_inside(to, bytes, !up); };
    return goes(true) || goes(false) ? stream->submit([=] { memcpy(to, from, bytes); }) : INVALID;
}

struct Grid {
    unsigned x, y;
};

struct Function {
    void (*run)(Grid, unsigned threads, unsigned shared_bytes, const u64* arguments, size_t count);
    unsigned shared_limit = 48 << 10;
};

static Status launch(Function* function, Grid grid, unsigned threads, unsigned shared_bytes, Stream* stream,
                     u64** pointers) {
    if (grid.x == 0 || grid.y == 0 || shared_bytes > function->shared_limit) return INVALID;
    std::vector<u64> arguments;
    while (*pointers) arguments.push_back(**pointers++);
    return stream->submit([=] {
        if (kernels_left == 0) return;
        kernels_left--;
        function->run(grid, threads, shared_bytes, arguments.data(), arguments.size());
    });
}

// Column by column.
struct Layout {
    Format format;
    long rows, columns, stride;

    float get(const void* data, long row, long column) const {
        long i = column * stride + row;
        if (format != FP8) return (format == F16 ? widen_f16 : widen_bf16)(((const unsigned short*)data)[i]);
        int code = ((const unsigned char*)data)[i], exponent = code >> 3 & 15;
        return (code & 128 ? -1 : 1) * std::ldexp(exponent ? 8 + code % 8 : 2 * (code % 8), exponent - 10);
    }

    void set(void* data, long row, long column, float x) const {
        if (format == F32) ((float*)data)[column * stride + row] = x;
        else ((unsigned short*)data)[column * stride + row] = format == F16 ? narrow_f16(x) : narrow_bf16(x);
    }
};

// The transpose of A, times B: the only form that float8 has.
static Status multiply(const void* a, Layout la, const void* b, Layout lb, void* c, Layout lc, Stream* stream) {
    bool fits = la.rows == lb.rows && la.columns == lc.rows && lb.columns == lc.columns;
    bool typed = la.format == lb.format && (lc.format == F32 || lc.format == la.format || la.format == FP8);
    if (!fits || !typed || (la.format == FP8 && (la.stride % 16 || lb.stride % 16 || lc.stride % 8))) return INVALID;
    return stream->submit([=] {
        std::vector<float> weights(la.rows), x(lb.rows * lb.columns);
        for (size_t i = 0; i < x.size(); i++) x[i] = lb.get(b, i % lb.rows, i / lb.rows);
        for (long row = 0; row < lc.rows; row++) {
            for (long k = 0; k < la.rows; k++) weights[k] = la.get(a, k, row);
            for (long column = 0; column < lc.columns; column++) {
                float sum = 0;
                for (long k = 0; k < la.rows; k++) sum += weights[k] * x[column * lb.rows + k];
                lc.set(c, row, column, sum);
            }
        }
    });
}

static std::string temporary(const std::string& contents) {
    std::string path = setting("TMPDIR", "/tmp") + "/shim-XXXXXX";
    close(mkstemp(path.data()));
    std::ofstream(path, std::ios::binary) << contents;
    return path;
}

// The image is a shared library, after its length.
struct Program {
    std::string source, image;

    int compile() {
        // Each kernel is exported where the section that defines it ends.
        for (size_t at = 0; (at = source.find('\n', at + 1)) != source.npos;) {
            if (source.compare(at, 8, "\nKERNEL(") && source.compare(at, 8, "\nSTREAM(")) continue;
            std::string line = "\nEXPORT(" + source.substr(at + 8, source.find(',', at) - at - 8) + ")";
            source.insert(std::min(source.find("\n#", at), source.size()), line);
        }
        source.insert(source.find("#line 1 \"types.h\""), "#include \"language.h\"\n");
        source.insert(source.find("#line 1 \"rows.h\""), "#include \"platform.h\"\n");
        std::string from = temporary(source), to = temporary("");
        std::string command = "c++ -std=c++17 -O1 -march=native -w -shared -fPIC "
                              "-fno-strict-aliasing -fno-gnu-unique -Wl,-Bsymbolic "
                              "-fsanitize=alignment -fsanitize-undefined-trap-on-error -I'" SHIM_FOLDER "' -x c++ ";
        int status = system((command + from + " -o " + to).c_str());
        std::ifstream file(to, std::ios::binary);
        image.assign(std::istreambuf_iterator<char>(file), {});
        u64 length = image.size();
        image.insert(0, (char*)&length, sizeof length);
        unlink(from.c_str()), unlink(to.c_str());
        return status == 0 ? 0 : 6;
    }
};

static Status load(void** module, const char* image) {
    u64 length;
    memcpy(&length, image, sizeof length);
    std::string path = temporary({image + sizeof length, length});
    *module = dlopen(path.c_str(), RTLD_NOW);
    unlink(path.c_str());
    return *module ? OK : INVALID;
}

static Status find(Function** out, void* module, const char* name) {
    auto run = (decltype(Function::run)*)dlsym(module, ("launch_" + std::string(name)).c_str());
    return run ? (*out = new Function{*run}, OK) : NOT_FOUND;
}
