/* shim.h: what the Python package calls through ctypes besides psd.h. None of it uses Python's
 * API, so one build serves every Python. */
#ifndef PSD_PYTHON_SHIM_H
#define PSD_PYTHON_SHIM_H

#include "psd.h"

/* Puts our SIGINT handler in front of Python's, unless it or another library's is there. */
PSD_API void psd_python_watch(void);

/* For psd_options.interrupted. */
PSD_API bool psd_python_interrupted(void *context);

/* Where a slot lies in a batch whose features all have the same number of bags, and one output. */
typedef struct psd_python_slot {
    size_t feature, column;
    uint64_t key_add;
    bool mean;
} psd_python_slot;

typedef struct psd_python_layout {
    const psd_python_slot *slots;
    size_t slot_count;
    size_t key_uses; /* the most slots that read one key; 0 if the only slot reads them all */
} psd_python_layout;

typedef struct psd_python_bags {
    const void *keys;
    size_t count;
    const void *offsets; /* NULL: the bags are equal */
    size_t bags;         /* of each feature */
    const float *weights;
    bool keys_32, offsets_32, no_last_offset, evaluate;
} psd_python_bags;

typedef struct psd_python_gradient {
    psd_ticket ticket;
    const psd_python_layout *layout;
    float *data;
    size_t stride;
} psd_python_gradient;

/* These do the work that is per slot, and then make psd.h's call of the same name. */
#define PSD_PYTHON_ENOMEM (-1000) /* which leaves psd_last_error() as it was */
PSD_API int psd_python_prefetch(psd_table *table, const psd_python_layout *layout,
                                const psd_python_bags *bags, psd_stream stream, psd_ticket *ticket);
PSD_API int psd_python_pull(psd_table *table, psd_ticket ticket, const psd_python_layout *layout,
                            float *data, size_t stride, psd_stream stream);
PSD_API int psd_python_push(psd_table *table, const psd_optimizer *optimizer,
                            const psd_python_gradient *parts, size_t count, float scale,
                            psd_stream stream);
PSD_API int psd_python_router_plan(psd_router *router, const psd_python_layout *layout,
                                   const psd_python_bags *bags, uint64_t *keys, int64_t *counts,
                                   psd_stream stream);
/* psd_router_sum, or else psd_router_pool. */
PSD_API int psd_python_router_pass(psd_router *router, const psd_python_layout *layout, float *rows,
                                   size_t row_stride, float *data, size_t stride, bool sum,
                                   psd_stream stream);

#endif
