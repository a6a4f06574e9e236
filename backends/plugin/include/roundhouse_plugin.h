/* The ABI of a Roundhouse driver: a shared library that exports `roundhouse_driver`.
 *
 * Within one version, nothing here changes but this: structs that Roundhouse fills may gain fields at their
 * end, and there may be more RH_CAN_ flags. A new field matters only to a driver that sets its flag.
 *
 * Strings are UTF-8 and end in NUL. A pointer that Roundhouse passes is valid until the call returns; what a
 * driver passes is copied at once. `probe` and `generate` are called from many threads at the same time. No
 * exception or longjmp may leave a call. */
#ifndef ROUNDHOUSE_PLUGIN_H
#define ROUNDHOUSE_PLUGIN_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#define RH_ABI_VERSION 1

/* What a call returns. */
enum {
    RH_OK = 0,           /* for `generate`: it ended at a stop token, or was cancelled */
    RH_LENGTH = 1,       /* it ended at `max_tokens` */
    RH_INVALID = -1,     /* the request is at fault: a 400, and no retry */
    RH_OVERLOADED = -2,  /* a 429, or another backend; it does not count against the engine's health */
    RH_UNAVAILABLE = -3, /* a 503, or another backend */
    RH_FAILED = -4       /* a 502, or another backend, which may continue the reply */
};

/* What a driver honours, beyond `max_tokens`, `temperature`, `top_p` and `seed`. A request that needs more goes to
 * another backend, or is refused. */
enum {
    RH_CAN_TOP_K = 1 << 0,
    RH_CAN_MIN_P = 1 << 1,
    RH_CAN_PENALTIES = 1 << 2, /* presence and frequency */
    RH_CAN_REPETITION_PENALTY = 1 << 3,
    RH_CAN_LOGIT_BIAS = 1 << 4,
    RH_CAN_MIN_TOKENS = 1 << 5,
    RH_CAN_BAN_TOKENS = 1 << 6,
    RH_CAN_LOGPROBS = 1 << 7,
    RH_CAN_CACHE_SALT = 1 << 8
};

/* Why a call failed. Clients may see it. It starts out empty. */
typedef struct rh_error {
    char message[512];
} rh_error;

/* One entry of the backend's `options`. */
typedef struct rh_option {
    const char *name;
    const char *value;
} rh_option;

/* It starts out as zeros, which mean "not known". */
typedef struct rh_status {
    uint64_t can;
    uint32_t context;    /* the most tokens in a sequence, prompt and output together */
    uint32_t vocabulary;
    uint32_t slots;      /* calls of `generate` at once; each has a thread. The default is 16. */
} rh_status;

typedef struct rh_score {
    uint32_t token;
    float value;
} rh_score;

/* One sequence to generate. It fits the context and the vocabulary. */
typedef struct rh_job {
    const uint32_t *prompt;
    size_t prompt_count;
    /* Roundhouse cancels the job at any of these, so a driver need only look at them for `min_tokens`. */
    const uint32_t *stop_tokens;
    size_t stop_token_count;
    /* Never to be drawn. */
    const uint32_t *banned_tokens;
    size_t banned_token_count;
    const rh_score *logit_bias;
    size_t logit_bias_count;
    /* Jobs may share cached prefixes only if their salts are equal. */
    const char *cache_salt;
    uint64_t seed;
    uint32_t max_tokens;
    uint32_t min_tokens; /* until then, no stop token is drawn */
    int32_t logprobs;    /* how many alternatives to report, or -1 for no logprobs */
    uint32_t top_k;      /* 0 keeps every token */
    float temperature;   /* 0 is greedy */
    float top_p;
    float min_p;
    float presence_penalty;
    float frequency_penalty;
    float repetition_penalty;
} rh_job;

/* Where a job's output goes. Call these from one thread at a time. Each returns non-zero once the job is
 * cancelled; `generate` must then return soon. The first two wait while the client is behind. */
typedef struct rh_sink rh_sink;
struct rh_sink {
    /* Says that the job will not be refused, and how much of its prompt was cached. The first token implies it. */
    int32_t (*accept)(const rh_sink *sink, uint32_t cached_tokens);
    /* One token, the stop token included. The rest matters only with `logprobs`: the likeliest alternative first. */
    int32_t (*token)(const rh_sink *sink, uint32_t token, float logprob, const rh_score *top, size_t top_count);
    /* For long work between tokens. */
    int32_t (*cancelled)(const rh_sink *sink);
};

typedef struct rh_driver {
    /* RH_ABI_VERSION. It is the first field in every version. */
    uint32_t abi_version;
    /* Loads an engine into `*engine`. It should refuse an option that it does not know. */
    int32_t (*open)(const rh_option *options, size_t option_count, void **engine, rh_error *error);
    /* Called every few seconds, and must return at once. */
    int32_t (*probe)(void *engine, rh_status *status, rh_error *error);
    int32_t (*generate)(void *engine, const rh_job *job, const rh_sink *sink, rh_error *error);
    /* Called after every other call has returned; it may not be when the process exits. */
    void (*close)(void *engine);
} rh_driver;

/* The result must live as long as the library. */
__attribute__((visibility("default"))) const rh_driver *roundhouse_driver(void);

#ifdef __cplusplus
}
#endif
#endif
