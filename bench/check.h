/* check.h: holds sampled rows and outputs of a run to a float64 reference. */
#ifndef PSD_BENCH_CHECK_H
#define PSD_BENCH_CHECK_H

#include "bench/workload.h"

enum { SAMPLES = 64 };

/* Batches in host memory that are about to run, and rows that they will change. */
typedef struct sample {
    const workload *load;
    psd_table *table;
    const uint8_t *batches;
    size_t batch_count;
    float *gradients;
    uint64_t pushes_before;
    uint64_t keys[SAMPLES];
    size_t slots[SAMPLES];
    double *rows;
} sample;

/* Chooses the keys and reads their rows; the caller has filled the members before pushes_before. */
void sample_begin(sample *rows, psd_client *client);

/* After the batches have run: the rows that differ from the reference, each named on stderr. */
size_t sample_end(sample *rows);

/* The same for a bag of each slot, after a pull of `batch` into `output` on the device. */
size_t check_output(const workload *load, psd_client *client, psd_table *table,
                    const uint8_t *batch, float *output);

#endif
