/* initial.h: the value of a row before its first push, a pure function of (seed, key).
 *
 * It has the same bits on every backend, because it uses only integer and correctly rounded
 * operations, and the build forbids contraction. That is why log and sin are series here. */
#ifndef PSD_CORE_INITIAL_H
#define PSD_CORE_INITIAL_H

#include <math.h>

#include "core/hash.h"
#include "core/row.h"

typedef struct psd_origin {
    psd_optimizer_kind optimizer;
    psd_initializer initializer;
    float accumulator;
    uint32_t width;
    uint64_t seed;
} psd_origin;

PSD_INLINE psd_origin psd_origin_of(const psd_table_spec *spec)
{
    psd_origin origin = {spec->optimizer.kind, spec->initializer,
                         (float)spec->optimizer.initial_accumulator, spec->width, spec->seed};
    return origin;
}

/* Names a row's sequence of random draws. */
PSD_INLINE uint64_t psd_row_sequence(uint64_t seed, uint64_t key)
{
    return psd_key_hash(key + psd_key_hash(seed));
}

PSD_INLINE uint64_t psd_draw(uint64_t sequence, uint32_t column)
{
    return psd_key_hash(sequence + column);
}

/* The low 24 bits as a fraction in [0, 1). */
PSD_INLINE float psd_fraction(uint64_t bits)
{
    return (float)(int32_t)(bits & 0xffffff) * 0x1p-24F;
}

/* ln x for a normal x > 0, from x = m 2^e with m near 1, and ln m = 2 atanh((m - 1) / (m + 1)). */
PSD_INLINE float psd_series_log(float x)
{
    const uint32_t root_half = 0x3f3504f3;
    uint32_t bits;
    memcpy(&bits, &x, sizeof bits);
    int32_t exponent = (int32_t)(bits - root_half) >> 23;
    bits -= (uint32_t)exponent << 23;
    memcpy(&x, &bits, sizeof x);
    float t = (x - 1) / (x + 1);
    float s = t * t;
    float atanh = t * (1 + s * (1 / 3.0F + s * (1 / 5.0F + s * (1 / 7.0F + s * (1 / 9.0F)))));
    return (float)exponent * 0.69314718F + 2 * atanh;
}

/* sin x for |x| <= pi / 2. */
PSD_INLINE float psd_series_sin(float x)
{
    float s = x * x;
    float tail = 1 / 5040.0F - s * (1 / 362880.0F - s * (1 / 39916800.0F));
    return x * (1 - s * (1 / 6.0F - s * (1 / 120.0F - s * tail)));
}

PSD_INLINE float psd_initial_weight(psd_initializer init, uint64_t sequence, uint32_t column)
{
    if (init.kind == PSD_INIT_CONSTANT)
        return init.a;
    uint64_t bits = psd_draw(sequence, column);
    if (init.kind == PSD_INIT_UNIFORM)
        return init.a + (init.b - init.a) * psd_fraction(bits);
    /* Box and Muller's transform. */
    float radius = sqrtf(-2 * psd_series_log(1 - psd_fraction(bits)));
    float angle = 3.14159265F * (psd_fraction(bits >> 32) - 0.5F);
    return init.a + init.b * (radius * psd_series_sin(angle));
}

/* Float `column` of a new row, counting weights and then state. Its tail is all zeros. */
PSD_INLINE float psd_initial_value(const psd_origin *origin, uint64_t sequence, uint32_t column)
{
    if (column >= origin->width)
        return origin->accumulator;
    if (origin->optimizer == PSD_CTR && column != PSD_CTR_SCALAR)
        return 0;
    return psd_initial_weight(origin->initializer, sequence, column);
}

/* With a constant kind, this loop vectorises. Returns the columns that it filled. */
PSD_INLINE uint32_t psd_weights_init(psd_initializer_kind kind, psd_origin origin,
                                     uint64_t sequence, float *row)
{
    origin.initializer.kind = kind;
    for (uint32_t column = 0; column < origin.width; column++)
        row[column] = psd_initial_weight(origin.initializer, sequence, column);
    return origin.width;
}

PSD_INLINE void psd_row_init(const psd_origin *origin, uint64_t key, float *row)
{
    psd_layout layout = psd_layout_of(origin->optimizer, origin->width);
    uint64_t sequence = psd_row_sequence(origin->seed, key);
    uint32_t column = 0;
    if (origin->optimizer != PSD_CTR && origin->initializer.kind == PSD_INIT_NORMAL)
        column = psd_weights_init(PSD_INIT_NORMAL, *origin, sequence, row);
    if (origin->optimizer != PSD_CTR && origin->initializer.kind == PSD_INIT_UNIFORM)
        column = psd_weights_init(PSD_INIT_UNIFORM, *origin, sequence, row);
    for (; column < psd_row_floats(layout); column++)
        row[column] = psd_initial_value(origin, sequence, column);
    memset(psd_row_tail_of(layout, row), 0, sizeof(psd_row_tail));
}

#endif
