/* sums.h: the model's arithmetic, written once for the CPU's loops and the GPU's kernels.
 *
 * With w[f] and v[f] the weight and the vector of field f, each summed over its bag:
 *
 *     logit = bias + sum of w[f] + sum over pairs f < g of v[f] . v[g]
 *
 * The loss is the batch's mean log-loss. Every sum runs in an order fixed by the batch's shape, so
 * results repeat bit for bit. Gradients overwrite the pulled values that they belong to. */
#ifndef TRAIN_SUMS_H
#define TRAIN_SUMS_H

#include <math.h>
#include <stdbool.h>
#include <stddef.h>

#ifdef __CUDACC__
#define SUMS_INLINE static __host__ __device__ __forceinline__
#else
#define SUMS_INLINE static inline
#endif

/* All pointers are to device memory. Field f of example e is cell e * fields + f. */
typedef struct sums {
    size_t examples, fields, width; /* the width is zero without vectors */
    const float *labels;            /* [examples] */
    float *bias;                    /* [1] */
    float *weights, *vectors;       /* cell c starts at c times the stride */
    float *counts; /* show and click of CTR rows, at the weights' stride; or NULL */
    size_t weight_stride, vector_stride;
    float *totals, *pairs;  /* [examples][width] */
    float *logits, *errors; /* [examples] */
} sums;

/* Phase 1, for each example and component. */
SUMS_INLINE void sum_component(const sums *s, size_t example, size_t component)
{
    const float *v = s->vectors + example * s->fields * s->vector_stride + component;
    float total = 0, squares = 0;
    for (size_t f = 0; f < s->fields; f++) {
        float value = v[f * s->vector_stride];
        total += value;
        squares += value * value;
    }
    s->totals[example * s->width + component] = total;
    s->pairs[example * s->width + component] = 0.5F * (total * total - squares);
}

/* Phase 2, for each example. Its error is the loss's derivative by its logit. */
SUMS_INLINE void sum_example(const sums *s, size_t example)
{
    float logit = *s->bias;
    for (size_t f = 0; f < s->fields; f++)
        logit += s->weights[(example * s->fields + f) * s->weight_stride];
    for (size_t k = 0; k < s->width; k++)
        logit += s->pairs[example * s->width + k];
    s->logits[example] = logit;
    s->errors[example] = (1 / (1 + expf(-logit)) - s->labels[example]) / (float)s->examples;
}

/* Phase 3, in training only, for each cell. */
SUMS_INLINE void write_gradient(const sums *s, size_t example, size_t field)
{
    const size_t cell = example * s->fields + field;
    const float error = s->errors[example];
    s->weights[cell * s->weight_stride] = error;
    if (s->counts) {
        s->counts[cell * s->weight_stride] = 1;
        s->counts[cell * s->weight_stride + 1] = s->labels[example];
    }
    for (size_t k = 0; k < s->width; k++) {
        float *value = &s->vectors[cell * s->vector_stride + k];
        *value = error * (s->totals[example * s->width + k] - *value);
    }
}

/* Phase 4, in training only. The bias's gradient is the sum of the errors: lanes add every
 * BIAS_LANES-th, and then the lanes are added. */
#define BIAS_LANES 128

SUMS_INLINE float sum_every(const float *values, size_t first, size_t count, size_t step)
{
    float total = 0;
    for (size_t i = first; i < count; i += step)
        total += values[i];
    return total;
}

#ifdef __cplusplus
extern "C" {
#endif

void sums_on_cpu(const sums *s, bool training);

/* Queues the phases on the default stream. Returns NULL, or the cause of failure. */
const char *sums_on_gpu(const sums *s, bool training, int gpu);

#ifdef __cplusplus
}
#endif

#endif
