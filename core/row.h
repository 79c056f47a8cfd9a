/* row.h: the record that a key maps to. It always moves whole. Version 1, in 32-bit words:
 *
 *   float weights[width]
 *   float state[state_width]    the optimizer's; psd.h lists it by kind
 *   u32   step                  of the last push or set, modulo 2^32
 *   u32   flags                 PSD_ROW_*
 *
 * The wire, the disk and the servers hold exactly these bytes. The caches pad them to 16. */
#ifndef PSD_CORE_ROW_H
#define PSD_CORE_ROW_H

#include "core/portable.h"
#include "psd.h"

#define PSD_ROW_SEEN 0xffffU      /* how often pushes held the key, until it is admitted */
#define PSD_ROW_EXISTS (1U << 16) /* without it, readers, dumps and digests pass the record by */
#define PSD_ROW_DIRTY (1U << 31)  /* newer than the servers' copy; never set outside a cache */

/* A CTR row's weights, and its state. */
enum { PSD_CTR_SHOW, PSD_CTR_CLICK, PSD_CTR_SCALAR, PSD_CTR_VECTOR };
enum {
    PSD_CTR_SLOT,
    PSD_CTR_DELTA,
    PSD_CTR_SCALAR_G2SUM,
    PSD_CTR_VECTOR_G2SUM,
    PSD_CTR_HAS_VECTOR,
    PSD_CTR_STATE_WIDTH
};

typedef struct psd_layout {
    uint32_t width, state_width;
} psd_layout;

typedef struct psd_row_tail {
    uint32_t step, flags;
} psd_row_tail;

PSD_INLINE psd_layout psd_layout_of(psd_optimizer_kind kind, uint32_t width)
{
    psd_layout layout = {width, 0};
    if (kind == PSD_ADAGRAD)
        layout.state_width = width;
    else if (kind == PSD_ROWWISE_ADAGRAD)
        layout.state_width = 1;
    else if (kind == PSD_ADAM)
        layout.state_width = 2 * width;
    else if (kind == PSD_CTR)
        layout.state_width = PSD_CTR_STATE_WIDTH;
    return layout;
}

/* Weights and state together. */
PSD_INLINE uint32_t psd_row_floats(psd_layout layout)
{
    return layout.width + layout.state_width;
}

PSD_INLINE uint32_t psd_row_bytes(psd_layout layout)
{
    return psd_row_floats(layout) * (uint32_t)sizeof(float) + (uint32_t)sizeof(psd_row_tail);
}

PSD_INLINE psd_row_tail *psd_row_tail_of(psd_layout layout, const void *row)
{
    return (psd_row_tail *)((const float *)row + psd_row_floats(layout));
}

#endif
