/* An example driver. Its "model" says the prompt again, over and over.
 *
 *     cc -shared -fPIC -I ../include parrot.c -o libparrot.so
 */
#define _POSIX_C_SOURCE 200809L
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#include "roundhouse_plugin.h"

typedef struct {
    long delay_ms;   /* before each token */
    long fail_after; /* tokens; negative for never */
} parrot;

static int32_t fail(rh_error *error, int32_t code, const char *problem, const char *name) {
    snprintf(error->message, sizeof error->message, "%s%s", problem, name);
    return code;
}

static int32_t parrot_open(const rh_option *options, size_t count, void **engine, rh_error *error) {
    parrot settings = {.delay_ms = 0, .fail_after = -1};
    for (size_t i = 0; i < count; i++) {
        char *end;
        long number = strtol(options[i].value, &end, 10);
        if (*end) return fail(error, RH_INVALID, "a whole number is needed for ", options[i].name);
        if (strcmp(options[i].name, "delay_ms") == 0) settings.delay_ms = number;
        else if (strcmp(options[i].name, "fail_after") == 0) settings.fail_after = number;
        else return fail(error, RH_INVALID, "there is no option ", options[i].name);
    }
    *engine = malloc(sizeof settings);
    if (!*engine) return fail(error, RH_FAILED, "out of memory", "");
    *(parrot *)*engine = settings;
    return RH_OK;
}

static int32_t parrot_probe(void *engine, rh_status *status, rh_error *error) {
    (void)engine, (void)error;
    status->context = 4096;
    status->slots = 4;
    status->can = RH_CAN_LOGPROBS;
    return RH_OK;
}

static int32_t parrot_generate(void *engine, const rh_job *job, const rh_sink *sink, rh_error *error) {
    const parrot *self = engine;
    if (sink->accept(sink, 0)) return RH_OK;
    for (uint32_t i = 0; i < job->max_tokens; i++) {
        for (long waited = 0; waited < self->delay_ms; waited++) {
            if (sink->cancelled(sink)) return RH_OK;
            nanosleep(&(struct timespec){.tv_nsec = 1000000}, NULL);
        }
        if (i == self->fail_after) return fail(error, RH_FAILED, "the parrot has lost its voice", "");
        /* It is sure of every token, so no sampling value changes anything. */
        rh_score certain = {job->prompt[i % job->prompt_count], 0};
        if (sink->token(sink, certain.token, certain.value, &certain, 1)) return RH_OK;
    }
    return RH_LENGTH;
}

const rh_driver *roundhouse_driver(void) {
    static const rh_driver driver = {RH_ABI_VERSION, parrot_open, parrot_probe, parrot_generate, free};
    return &driver;
}
