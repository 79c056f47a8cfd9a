/* options.h: the command line. */
#ifndef TRAIN_OPTIONS_H
#define TRAIN_OPTIONS_H

#include "format.h"
#include "model.h"

#define MAX_WORKERS 256

typedef struct options {
    psd_options client;
    uint32_t workers, gpu_count;
    uint32_t gpus[MAX_WORKERS]; /* of the first workers */
    const char *train, *test;
    uint32_t holdout;
    format format;
    model_settings model;
    uint32_t epochs, batch, lookahead;
    uint64_t checkpoint_every;
    bool resume, warm_start, json;
} options;

extern const char *const model_names[];

/* Exits after --help, and with status 2 after a mistake. */
void options_parse(int argc, char **argv, options *out);

#endif
