/* workload.h: the benchmark's tables and batches. */
#ifndef PSD_BENCH_WORKLOAD_H
#define PSD_BENCH_WORKLOAD_H

#include "bench/common.h"

enum { MAX_SLOTS = 100 };

typedef enum workload_kind { MULTIHOT, ONEHOT, NARROW, SMALL, WORKLOADS } workload_kind;

extern const char *const workload_names[WORKLOADS];

/* A workload, and what the user changed in it. */
typedef struct workload_options {
    workload_kind kind;
    uint32_t width, batch; /* 0: the workload's */
    double skew;           /* Zipf's exponent; 0 is uniform */
    double scale;          /* of the rows in each slot */
    uint64_t drift;        /* rows by which each slot's ranking moves in a step */
    bool cold;             /* no batch shares a key with another */
    bool unpooled;
    psd_optimizer_kind optimizer;
} workload_options;

typedef struct workload_slot {
    uint64_t rows;
    size_t bag_size;            /* the most, where bags vary */
    size_t keys_at, offsets_at; /* bytes into a batch */
    size_t first_bag;           /* its first row in an unpooled output */
} workload_slot;

typedef struct workload {
    workload_options options; /* with the width and the batch filled in */
    psd_table_spec spec;
    workload_slot slots[MAX_SLOTS];
    size_t slot_count;
    bool varying_bags; /* from no key to bag_size, with 32-bit offsets */
    uint64_t rows;
    size_t batch_bytes, output_rows;
} workload;

workload make_workload(workload_options options);

uint64_t key_of(size_t slot, uint64_t index);

/* Draws batches `first` to `first + count - 1`, each into batch_bytes of `batches`. */
void draw_batches(const workload *load, uint64_t first, size_t count, uint8_t *batches);

/* A slot of the batch in `drawn`, with its arrays in `copy`, which may be on the device. */
psd_slot slot_of(const workload *load, const uint8_t *drawn, const uint8_t *copy, size_t slot);

/* Where a bag of a slot in host memory starts; `bag` may be one past the last. */
size_t bag_start(const psd_slot *slot, size_t bag);

/* A slot's part of the output or gradient: [batch][slot][width], or slot after slot if unpooled. */
psd_matrix matrix_of(const workload *load, float *all, size_t slot);

/* Random gradients, which the caller frees. For CTR rows, each holds one show. */
float *draw_gradients(const psd_table_spec *spec, size_t rows);

psd_push_options push_options_of(const workload *load);

/* Gives each of the workload's rows one push, in shuffled order, `batch_keys` at a time. */
void create_rows(const workload *load, psd_client *client, psd_table *table, size_t batch_keys);

#endif
