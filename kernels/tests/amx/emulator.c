// Lets a program use AMX on a processor that has only AVX-512. Loaded with LD_PRELOAD, it grants the permission that
// Linux would refuse, and carries out each tile instruction that the processor traps on. It ends the program for
// whatever a real processor would fault on. With AMX_COUNTS set, it adds what it has multiplied to that file.

#define _GNU_SOURCE
#include <math.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <ucontext.h>
#include <unistd.h>

enum { REGISTERS = 8, MAX_ROWS = 16, ROW_BYTES = 64 };

typedef struct {
    int rows;
    int bytes;
    uint8_t data[MAX_ROWS][ROW_BYTES];
} Tile;

static __thread Tile tiles[REGISTERS] __attribute__((tls_model("initial-exec")));
static atomic_bool is_permitted;
static atomic_long bf16_products;
static atomic_long byte_products;

static void require(bool condition, const char *problem) {
    if (!condition) {
        dprintf(STDERR_FILENO, "AMX emulator: %s\n", problem);
        abort();
    }
}

static Tile *tile(int number) {
    require(number < REGISTERS && tiles[number].rows > 0, "a register is used that has no shape");
    require(tiles[number].bytes % 4 == 0, "a register's rows are not whole words");
    return &tiles[number];
}

static void configure(const uint8_t *config) {
    memset(tiles, 0, sizeof tiles);
    require(config[0] == 1, "the palette is not 1");
    for (int at = 1; at < 64; at++) {
        bool is_shape = (at >= 16 && at < 16 + 2 * REGISTERS) || (at >= 48 && at < 48 + REGISTERS);
        require(is_shape || config[at] == 0, "a reserved byte of the configuration is set");
    }
    for (int number = 0; number < REGISTERS; number++) {
        Tile *shaped = &tiles[number];
        shaped->bytes = config[16 + 2 * number] | config[17 + 2 * number] << 8;
        shaped->rows = config[48 + number];
        require(shaped->rows <= MAX_ROWS && shaped->bytes <= ROW_BYTES, "a register is too large");
        require((shaped->rows == 0) == (shaped->bytes == 0), "a register has rows or bytes, but not both");
    }
}

// AMX takes and gives numbers below the normal range as zero.
static float flushed(float value) { return fpclassify(value) == FP_SUBNORMAL ? copysignf(0, value) : value; }

static float bf16(const uint8_t *bytes) {
    uint32_t bits = (uint32_t)bytes[0] << 16 | (uint32_t)bytes[1] << 24;
    float value;
    memcpy(&value, &bits, sizeof value);
    return flushed(value);
}

// The first and the second values of the pairs have sums of their own, which are added at the end.
static void add_bf16_products(uint8_t *word, const uint8_t *x, const Tile *w, int column) {
    float halves[2] = {0, 0};
    for (int row = 0; row < w->rows; row++) {
        for (int half = 0; half < 2; half++) {
            float product_added = fmaf(bf16(x + 4 * row + 2 * half), bf16(w->data[row] + column + 2 * half), halves[half]);
            halves[half] = flushed(product_added);
        }
    }
    float sum;
    memcpy(&sum, word, sizeof sum);
    sum = flushed(flushed(sum) + flushed(halves[0] + halves[1]));
    memcpy(word, &sum, sizeof sum);
}

static void add_byte_products(uint8_t *word, const uint8_t *x, const Tile *w, int column) {
    uint32_t sum;
    memcpy(&sum, word, sizeof sum);
    for (int at = 0; at < 4 * w->rows; at++) {
        sum += (uint32_t)((int8_t)x[at] * w->data[at / 4][column + at % 4]);
    }
    memcpy(word, &sum, sizeof sum);
}

static void multiply(Tile *sums, const Tile *x, const Tile *w, bool is_bf16) {
    require(sums != x && sums != w && x != w, "a product uses one register twice");
    require(sums->rows == x->rows && sums->bytes == w->bytes && x->bytes == 4 * w->rows, "the shapes do not fit");
    for (int row = 0; row < sums->rows; row++) {
        for (int column = 0; column < sums->bytes; column += 4) {
            (is_bf16 ? add_bf16_products : add_byte_products)(sums->data[row] + column, x->data[row], w, column);
        }
    }
    atomic_fetch_add(is_bf16 ? &bf16_products : &byte_products, 1);
}

typedef struct {
    uint8_t *first;
    int64_t stride;
    // Of the instruction, from its ModRM byte on.
    int length;
} Operand;

// `extension` has VEX's bits for the high registers.
static Operand memory_operand(const uint8_t *modrm, int extension, const greg_t *saved) {
    static const int order[16] = {REG_RAX, REG_RCX, REG_RDX, REG_RBX, REG_RSP, REG_RBP, REG_RSI, REG_RDI,
                                  REG_R8,  REG_R9,  REG_R10, REG_R11, REG_R12, REG_R13, REG_R14, REG_R15};
    int mode = modrm[0] >> 6;
    int base = modrm[0] & 7;
    Operand operand = {.length = 1};
    if (base == 4) {
        int sib = modrm[operand.length++];
        int index = (sib >> 3 & 7) | (extension & 2) << 2;
        operand.stride = index == 4 ? 0 : saved[order[index]] * (1 << (sib >> 6));
        base = sib & 7;
    }
    require(mode != 3 && (mode != 0 || base != 5), "an address has no base register");
    int32_t displacement = mode == 1 ? (int8_t)modrm[operand.length] : 0;
    if (mode == 2) {
        memcpy(&displacement, modrm + operand.length, sizeof displacement);
    }
    operand.length += mode == 2 ? 4 : mode;
    operand.first = (uint8_t *)saved[order[base | (extension & 1) << 3]] + displacement;
    return operand;
}

// Each instruction is named by its opcode and the two bits that stand for its prefix.
enum {
    LDTILECFG_OR_TILERELEASE = 0x490,
    TILEZERO = 0x493,
    TILESTORED = 0x4b2,
    TILELOADD = 0x4b3,
    TDPBF16PS = 0x5c2,
    TDPBSUD = 0x5e2,
};

static void emulate(int signal, siginfo_t *information, void *context) {
    (void)signal, (void)information;
    greg_t *saved = ((ucontext_t *)context)->uc_mcontext.gregs;
    const uint8_t *code = (const uint8_t *)saved[REG_RIP];
    require(code[0] == 0xc4 && (code[1] & 0x1f) == 2, "an illegal instruction is none of AMX's");
    require(is_permitted, "the program has not asked for permission");
    int extension = ~code[1] >> 5 & 7;
    int instruction = code[3] << 4 | (code[2] & 3);
    const uint8_t *modrm = code + 4;
    int target = *modrm >> 3 & 7;
    int length = 1;
    if (instruction == TDPBF16PS || instruction == TDPBSUD) {
        multiply(tile(target), tile(*modrm & 7), tile(~code[2] >> 3 & 15), instruction == TDPBF16PS);
    } else if (instruction == TILEZERO) {
        memset(tile(target)->data, 0, sizeof tiles[0].data);
    } else if (instruction == LDTILECFG_OR_TILERELEASE && *modrm == 0xc0) {
        memset(tiles, 0, sizeof tiles);
    } else if (instruction == LDTILECFG_OR_TILERELEASE) {
        Operand config = memory_operand(modrm, extension, saved);
        configure(config.first + config.stride);
        length = config.length;
    } else {
        require(instruction == TILELOADD || instruction == TILESTORED, "an instruction is not emulated");
        Operand rows = memory_operand(modrm, extension, saved);
        Tile *moved = tile(target);
        for (int row = 0; row < moved->rows; row++) {
            uint8_t *memory = rows.first + row * rows.stride;
            if (instruction == TILELOADD) {
                memcpy(moved->data[row], memory, moved->bytes);
            } else {
                memcpy(memory, moved->data[row], moved->bytes);
            }
        }
        length = rows.length;
    }
    saved[REG_RIP] += 4 + length;
}

int arch_prctl(int code, unsigned long argument) {
    enum { REQUEST_PERMISSION = 0x1023, TILE_DATA = 18 };
    int result = syscall(SYS_arch_prctl, code, argument);
    if (result != 0 && code == REQUEST_PERMISSION && argument == TILE_DATA) {
        sigaction(SIGILL, &(struct sigaction){.sa_sigaction = emulate, .sa_flags = SA_SIGINFO}, NULL);
        is_permitted = true;
        return 0;
    }
    return result;
}

__attribute__((destructor)) static void report(void) {
    const char *path = getenv("AMX_COUNTS");
    FILE *file = path && is_permitted ? fopen(path, "a") : NULL;
    if (file) {
        fprintf(file, "emulated %ld products of bfloat16 and %ld of bytes\n", bf16_products, byte_products);
        fclose(file);
    }
}
