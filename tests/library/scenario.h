/* scenario.h: a random training job that a seed decides, and ways to run it.
 *
 * In each step, every table takes a turn: it pulls a few tickets, and pushes most of them at once.
 * All arrays lie in two arenas, which have twins in device memory, so a run never has to wait for
 * the device. */
#ifndef PSD_TESTS_LIBRARY_SCENARIO_H
#define PSD_TESTS_LIBRARY_SCENARIO_H

#include "tests/library/harness.h"

enum { MAX_TABLES = 3, MAX_TURN_TICKETS = 4, MAX_BATCH_SLOTS = 7, MAX_LOOKAHEAD = 8 };

typedef struct arena {
    uint8_t *bytes;
    size_t used;
} arena;

typedef struct span {
    size_t start, bytes;
} span;

typedef struct scenario_ticket {
    psd_batch batch;
    psd_slot slots[MAX_BATCH_SLOTS];
    psd_matrix outputs[MAX_BATCH_SLOTS], gradients[MAX_BATCH_SLOTS];
    const int32_t *slot_ids;
    bool pulled, pushed;
    span key_span, gradient_span; /* of the inputs */
    span output_span;
} scenario_ticket;

typedef struct scenario_turn {
    scenario_ticket tickets[MAX_TURN_TICKETS];
    size_t ticket_count;
    psd_push_options options;
    double rate; /* 0: the spec's */
} scenario_turn;

typedef struct scenario_table {
    const char *name;
    psd_table_spec spec;
    uint64_t *keys; /* all that its batches draw from, ascending */
    size_t key_count;
    size_t rows_needed; /* the most distinct keys in a turn */
    scenario_turn *turns;
} scenario_table;

typedef struct scenario {
    uint64_t seed;
    size_t steps, table_count;
    scenario_table tables[MAX_TABLES];
    arena inputs, outputs;
    support_path description;
} scenario;

/* Five seeds in a row give the first table all five optimizers. */
scenario *make_scenario(uint64_t seed, size_t steps);

/* How to run one. Nothing here may change a result. */
typedef struct run_plan {
    uint64_t seed;
    size_t lookahead;
    bool small_device_cache, small_host_cache; /* from exactly the rows that a turn needs */
    bool streams;   /* prefetch, pull and push each on its own stream, with random delays */
    bool meddle;    /* flush, read, pull twice and change the cache limits along the way */
    size_t stop_at; /* the last step to run; by default the scenario's last */
    int (*after_step)(void *context, psd_client *client, uint64_t step); /* optional */
    void *context;
} run_plan;

typedef struct run_result {
    uint64_t digests[MAX_TABLES];
    uint8_t *outputs;     /* the output arena, as the pulls of this run left it */
    psd_stats all_swaps;  /* the rows of the four swaps, over all tables */
    support_path failure; /* the message of the error that ended it */
} run_result;

/* Runs the steps after the job's last one. Returns the library's first error. */
int run_scenario(const scenario *job, psd_client *client, run_plan plan, run_result *result);

/* The same, where an error fails the test. */
run_result finish_scenario(const scenario *job, psd_client *client, run_plan plan);

/* Runs it with every row resident and no look-ahead, and holds it to the float64 model. */
run_result run_reference(const scenario *job);

void expect_same_digests(const scenario *job, const run_result *run, const run_result *reference);
void expect_same_outputs(const scenario *job, const run_result *run, const run_result *reference);

#endif
