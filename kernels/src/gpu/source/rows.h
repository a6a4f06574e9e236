// Rows of activations, and sums over threads.

// Every kernel calls this, or its two halves, before it touches anything that kernels write.
DEVICE void begin() {
    let_next_start();
    await_previous();
}

template <bool BRAIN> DEVICE void unpack(const Words& words, float (&x)[8]) {
    UNROLL for (int i = 0; i < 8; i++) {
        u16 bits = words.at[i / 2] >> i % 2 * 16;
        x[i] = BRAIN ? __uint_as_float((u32)bits << 16) : from_f16(bits);
    }
}

template <bool BRAIN> DEVICE Words pack(const float (&x)[8]) {
    Words words;
    UNROLL for (int i = 0; i < 4; i++) {
        words.at[i] = BRAIN ? pack_bf16(x[2 * i], x[2 * i + 1]) : pack_f16(x[2 * i], x[2 * i + 1]);
    }
    return words;
}

// An address whose lowest bit says that it holds float32 and not 16-bit numbers.
struct Rows {
    u64 tagged;

    DEVICE bool wide() const { return tagged & 1; }
    template <class T> DEVICE T* as() const { return (T*)(tagged & ~1ull); }

    // Eight values, from a multiple of eight on.
    DEVICE void load(u64 index, float (&x)[8]) const {
        if (!wide()) {
            Words words = as<Words>()[index / 8];
            return unpack<BF16>(words, x);
        }
        UNROLL for (int half = 0; half < 2; half++) {
            Words words = as<Words>()[index / 4 + half];
            UNROLL for (int i = 0; i < 4; i++) x[4 * half + i] = __uint_as_float(words.at[i]);
        }
    }

    DEVICE void store(u64 index, const float (&x)[8]) const {
        if (!wide()) {
            as<Words>()[index / 8] = pack<BF16>(x);
            return;
        }
        UNROLL for (int half = 0; half < 2; half++) {
            Words words;
            UNROLL for (int i = 0; i < 4; i++) words.at[i] = __float_as_uint(x[4 * half + i]);
            as<Words>()[index / 4 + half] = words;
        }
    }

    DEVICE void set(u64 index, float x) const {
        if (wide()) as<float>()[index] = x;
        else as<u16>()[index] = BF16 ? pack_bf16(x, 0) : pack_f16(x, 0);
    }

    DEVICE void set_pair(u64 index, float a, float b) const {
        if (wide()) as<float>()[index] = a, as<float>()[index + 1] = b;
        else as<u32>()[index / 2] = BF16 ? pack_bf16(a, b) : pack_f16(a, b);
    }
};

struct Sum {
    static DEVICE float of(float a, float b) { return a + b; }
};

struct Max {
    static DEVICE float of(float a, float b) { return fmaxf(a, b); }
};

// Combines the lanes whose numbers differ only in the bits from LOW up to HIGH. All get the result.
template <class Op, int LOW = 1, int HIGH = WARP> DEVICE float over_lanes(float x) {
    UNROLL for (int mask = LOW; mask < HIGH; mask *= 2) x = Op::of(x, shuffle_xor(x, mask));
    return x;
}

template <class Op> DEVICE float over_block(float x) {
    __shared__ float warps[32];
    x = over_lanes<Op>(x);
    if (threadIdx.x % WARP == 0) warps[threadIdx.x / WARP] = x;
    __syncthreads();
    x = warps[0];
    for (int warp = 1; warp < blockDim.x / WARP; warp++) x = Op::of(x, warps[warp]);
    __syncthreads();
    return x;
}
