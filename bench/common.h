/* common.h: what psd-bench's commands share. Any error ends the program with a message. */
#ifndef PSD_BENCH_COMMON_H
#define PSD_BENCH_COMMON_H

#include <argp.h>
#include <inttypes.h>
#include <jansson.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "psd.h"
#include "support/process.h"
#include "support/random.h"
#include "support/stream.h"

#define COUNT_OF(array) (sizeof(array) / sizeof((array)[0]))
#define MIB ((uint64_t)1 << 20)
#define GIB ((uint64_t)1 << 30)

/* The commands. Each returns the exit status. */
int bench_steps(int argc, char **argv);
int bench_features(int argc, char **argv);
int bench_server(int argc, char **argv);
int bench_sharing(int argc, char **argv);
int bench_checkpoint(int argc, char **argv);

__attribute__((format(printf, 1, 2))) _Noreturn void die(const char *format, ...);

#define MUST(call) ((call) < 0 ? die("%s", psd_last_error()) : (void)0)

/* Zeroed. */
void *allocate(size_t count, size_t size);

void *device_copy_of(psd_client *client, const void *from, size_t bytes);

size_t smaller(size_t a, size_t b);
size_t larger(size_t a, size_t b);

/* The bytes that a row takes in a cache, at most. */
size_t cached_row_bytes(const psd_table_spec *spec);

/* Calls body(context, i) for each i below `count`, on every core. */
void parallel_for(size_t count, void (*body)(void *, size_t), void *context);
size_t core_count(void);

/* The option's value, which must lie in the range, and be whole unless `fractional`. */
double parse_number(struct argp_state *state, const char *option, const char *text, double low,
                    double high, bool fractional);

/* The position of a name, in any letter case. */
size_t parse_name(struct argp_state *state, const char *option, const char *text,
                  const char *const *names, size_t count);

/* A bit for each name in a list, or for all if it is "all". */
unsigned parse_names(struct argp_state *state, const char *option, char *text,
                     const char *const *names, size_t count);

/* Prints one line, and frees the value. */
void print_json(json_t *value);

/* Daemons on loopback TCP, or none, with a folder that is removed when the program ends. */
enum { MAX_SERVERS = 8 };

typedef struct cluster_options {
    unsigned count;   /* 0: a local server */
    unsigned threads; /* of each; 0: the daemon's default */
    bool tls;
} cluster_options;

typedef struct cluster {
    support_path folder, servers, key_file, threads;
    const char *arguments[8];
    support_daemon daemons[MAX_SERVERS];
    unsigned count;
} cluster;

/* There is one at a time: starting another stops the last. */
cluster *start_cluster(cluster_options options);
void stop_cluster(void);

/* Options for a writer on it that makes no automatic checkpoints. */
psd_options options_for(const cluster *servers, const char *device);

#endif
