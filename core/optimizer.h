/* optimizer.h: what a push does to a row, for every backend.
 *
 * A backend owns the loops and the sums. For each key it
 *   1. sums the gradients, and passes each column through psd_rule_gradient;
 *   2. sums psd_rule_square over the columns;
 *   3. calls psd_visit_load and psd_visit_decide, and leaves the row alone if that refuses;
 *   4. if the visit `learns`, calls psd_visit_element for each column;
 *   5. calls psd_visit_store.
 * The kind is an argument of its own, so that a constant there folds the other kinds away. */
#ifndef PSD_CORE_OPTIMIZER_H
#define PSD_CORE_OPTIMIZER_H

#include <float.h>

#include "core/initial.h"

/* No table has this kind. Its update replaces a cached row with what a server needs to run the real
 * one: the summed gradient in place of the weights, the slot id as the step, the uses as SEEN. */
#define PSD_SUMS ((psd_optimizer_kind)(PSD_CTR + 1))

typedef struct psd_ctr_rule {
    float rate, initial_g2sum, min, max;
} psd_ctr_rule;

/* The constants of one push. */
typedef struct psd_rule {
    psd_optimizer_kind kind;
    uint32_t width, step, admit_after;
    float scale; /* of summed gradients */
    float rate, epsilon;
    float gain1, gain2; /* Adam's 1 - beta */
    float nonclick_weight, click_weight, threshold, vector_range;
    psd_ctr_rule scalar, vector;
    uint64_t seed;
    uint32_t counts, row_floats; /* for PSD_SUMS: unscaled columns, and where the tail is */
} psd_rule;

#ifdef __cplusplus
extern "C" {
#endif

/* `push_number` counts from 1. Refuses options that the optimizer needs and lacks, or ignores. */
int psd_rule_of(const psd_table_spec *spec, const psd_optimizer *optimizer, uint64_t push_number,
                uint64_t step, const psd_push_options *options, psd_rule *rule);

void psd_rule_keep_sums(psd_rule *rule);

#ifdef __cplusplus
}
#endif

/* What a push holds for one key. */
typedef struct psd_sums {
    uint32_t uses;
    float squares;
    /* CTR only: */
    float head[PSD_CTR_VECTOR]; /* the first columns */
    int32_t slot_id;            /* of the first use */
    uint64_t key;
} psd_sums;

/* The part of a row that is not per column, while it is updated. */
typedef struct psd_visit {
    uint32_t flags;
    bool learns;
    float rate;
    float accumulator; /* row-wise Adagrad's, or a CTR vector's */
    /* CTR only: */
    float show, click, scalar, slot, delta, scalar_g2sum, shows;
    bool has_vector, creates_vector;
    uint64_t sequence;
} psd_visit;

/* Arrays of state with a float for each column. They follow the weights. */
PSD_INLINE uint32_t psd_moments_of(psd_optimizer_kind kind)
{
    return kind == PSD_ADAM ? 2 : kind == PSD_ADAGRAD;
}

PSD_INLINE float psd_rule_gradient(psd_optimizer_kind kind, const psd_rule *rule, uint32_t column,
                                   float sum)
{
    if (kind == PSD_SUMS && column < rule->counts)
        return sum;
    return kind == PSD_CTR && column < PSD_CTR_SCALAR ? sum : sum * rule->scale;
}

PSD_INLINE bool psd_needs_slot(psd_optimizer_kind kind)
{
    return kind == PSD_CTR || kind == PSD_SUMS;
}

PSD_INLINE float psd_rule_square(psd_optimizer_kind kind, uint32_t column, float gradient)
{
    return kind == PSD_CTR && column < PSD_CTR_VECTOR ? 0 : gradient * gradient;
}

/* What Adagrad and Adam divide by. */
PSD_INLINE float psd_rule_damping(const psd_rule *rule, float squares)
{
    return sqrtf(squares) + rule->epsilon;
}

PSD_INLINE float psd_ctr_score(float nonclick_weight, float click_weight, float show, float click)
{
    return nonclick_weight * (show - click) + click_weight * click;
}

PSD_INLINE float psd_ctr_rate(const psd_ctr_rule *part, float g2sum)
{
    return part->rate * sqrtf(part->initial_g2sum / (part->initial_g2sum + g2sum));
}

PSD_INLINE float psd_ctr_clamp(const psd_ctr_rule *part, float weight)
{
    return PSD_MIN(PSD_MAX(weight, part->min), part->max);
}

PSD_INLINE void psd_visit_load(psd_optimizer_kind kind, const psd_rule *rule, const float *row,
                               psd_visit *visit)
{
    const float *state = row + rule->width;
    visit->flags = psd_row_tail_of(psd_layout_of(kind, rule->width), row)->flags;
    if (kind == PSD_ROWWISE_ADAGRAD)
        visit->accumulator = state[0];
    if (kind != PSD_CTR)
        return;
    visit->show = row[PSD_CTR_SHOW];
    visit->click = row[PSD_CTR_CLICK];
    visit->scalar = row[PSD_CTR_SCALAR];
    visit->delta = state[PSD_CTR_DELTA];
    visit->scalar_g2sum = state[PSD_CTR_SCALAR_G2SUM];
    visit->accumulator = state[PSD_CTR_VECTOR_G2SUM];
    visit->has_vector = state[PSD_CTR_HAS_VECTOR] != 0;
}

PSD_INLINE bool psd_ctr_decide(const psd_rule *rule, const psd_sums *sums, psd_visit *visit)
{
    float shows = sums->head[PSD_CTR_SHOW];
    float clicks = sums->head[PSD_CTR_CLICK];
    visit->slot = (float)sums->slot_id;
    visit->shows = shows;
    visit->show += shows;
    visit->click += clicks;
    visit->delta += psd_ctr_score(rule->nonclick_weight, rule->click_weight, shows, clicks);
    if (shows > 0) {
        float mean = sums->head[PSD_CTR_SCALAR] / shows;
        float moved = visit->scalar + psd_ctr_rate(&rule->scalar, visit->scalar_g2sum) * mean;
        visit->scalar = psd_ctr_clamp(&rule->scalar, moved);
        visit->scalar_g2sum += mean * mean;
    }
    if (shows > 0 && visit->has_vector && rule->width > PSD_CTR_VECTOR) {
        visit->rate = psd_ctr_rate(&rule->vector, visit->accumulator);
        visit->accumulator += sums->squares / shows / shows / (float)(rule->width - PSD_CTR_VECTOR);
    }
    visit->creates_vector =
        !visit->has_vector && psd_ctr_score(rule->nonclick_weight, rule->click_weight, visit->show,
                                            visit->click) >= rule->threshold;
    if (visit->creates_vector) {
        visit->accumulator = 0;
        visit->sequence = psd_row_sequence(rule->seed, sums->key);
    }
    return visit->scalar_g2sum + visit->accumulator <= FLT_MAX;
}

/* False for a gradient that is not finite, or whose square is not. */
PSD_INLINE bool psd_visit_decide(psd_optimizer_kind kind, const psd_rule *rule,
                                 const psd_sums *sums, psd_visit *visit)
{
    float squares = sums->squares;
    for (uint32_t column = 0; kind == PSD_CTR && column < PSD_CTR_VECTOR; column++)
        squares += sums->head[column] * sums->head[column];
    if (!(squares <= FLT_MAX))
        return false;
    if (kind == PSD_SUMS) {
        visit->flags = PSD_ROW_DIRTY | PSD_MIN(sums->uses, PSD_ROW_SEEN);
        visit->slot = (float)sums->slot_id;
        visit->learns = true;
        return true;
    }
    uint32_t seen = (visit->flags & PSD_ROW_SEEN) + sums->uses;
    visit->learns = visit->flags & PSD_ROW_EXISTS || seen >= rule->admit_after;
    visit->flags = PSD_ROW_DIRTY | (visit->learns ? PSD_ROW_EXISTS : seen);
    visit->rate = rule->rate;
    if (visit->learns && kind == PSD_ROWWISE_ADAGRAD) {
        visit->accumulator += sums->squares / (float)rule->width;
        visit->rate /= psd_rule_damping(rule, visit->accumulator);
    }
    return !(visit->learns && kind == PSD_CTR) || psd_ctr_decide(rule, sums, visit);
}

PSD_INLINE float psd_ctr_created(const psd_rule *rule, uint64_t sequence, uint32_t column)
{
    return rule->vector_range * (1 - psd_fraction(psd_draw(sequence, column)));
}

PSD_INLINE float psd_ctr_element(const psd_rule *rule, const psd_visit *visit, uint32_t column,
                                 float gradient, float weight)
{
    if (column == PSD_CTR_SHOW)
        return visit->show;
    if (column == PSD_CTR_CLICK)
        return visit->click;
    if (column == PSD_CTR_SCALAR)
        return visit->scalar;
    if (visit->creates_vector)
        return psd_ctr_created(rule, visit->sequence, column);
    if (!visit->has_vector || visit->shows <= 0)
        return weight;
    return psd_ctr_clamp(&rule->vector, weight + visit->rate * (gradient / visit->shows));
}

/* `first` and `second` are the column's moments; those that the kind lacks are not touched. */
PSD_INLINE void psd_visit_element(psd_optimizer_kind kind, const psd_rule *rule,
                                  const psd_visit *visit, uint32_t column, float gradient,
                                  float *weight, float *first, float *second)
{
    if (kind == PSD_CTR || kind == PSD_SUMS) {
        *weight =
            kind == PSD_SUMS ? gradient : psd_ctr_element(rule, visit, column, gradient, *weight);
        return;
    }
    float direction = gradient;
    if (kind == PSD_ADAGRAD) {
        *first += gradient * gradient;
        direction = gradient / psd_rule_damping(rule, *first);
    } else if (kind == PSD_ADAM) {
        *first += rule->gain1 * (gradient - *first);
        *second += rule->gain2 * (gradient * gradient - *second);
        direction = *first / psd_rule_damping(rule, *second);
    }
    *weight -= visit->rate * direction;
}

PSD_INLINE void psd_visit_store(psd_optimizer_kind kind, const psd_rule *rule,
                                const psd_visit *visit, float *row)
{
    float *state = row + rule->width;
    psd_row_tail *tail = psd_row_tail_of(psd_layout_of(kind, rule->width), row);
    if (kind == PSD_SUMS)
        tail = (psd_row_tail *)(row + rule->row_floats);
    tail->step = kind == PSD_SUMS ? (uint32_t)(int32_t)visit->slot : rule->step;
    tail->flags = visit->flags;
    if (kind == PSD_ROWWISE_ADAGRAD)
        state[0] = visit->accumulator;
    if (kind != PSD_CTR || !visit->learns)
        return;
    state[PSD_CTR_SLOT] = visit->slot;
    state[PSD_CTR_DELTA] = visit->delta;
    state[PSD_CTR_SCALAR_G2SUM] = visit->scalar_g2sum;
    state[PSD_CTR_VECTOR_G2SUM] = visit->accumulator;
    state[PSD_CTR_HAS_VECTOR] = (float)(visit->has_vector || visit->creates_vector);
}

#ifndef __CUDACC__
#define PSD_SQUARE_LANES 8

/* All of the above on the CPU. `sum` holds the key's summed gradients, and is overwritten;
 * `sums` needs its uses, slot and key. Squares add up in lanes, so that the loop vectorises and
 * still has one order. gcc would unroll the loops of a constant width, and then leave them scalar.
 */
PSD_INLINE bool psd_row_update(psd_optimizer_kind kind, const psd_rule *rule, psd_sums *sums,
                               float *__restrict__ sum, float *__restrict__ row)
{
    const uint32_t width = rule->width;
#pragma GCC unroll 1
    for (uint32_t column = 0; column < width; column++)
        sum[column] = psd_rule_gradient(kind, rule, column, sum[column]);
    float lanes[PSD_SQUARE_LANES] = {0};
    size_t done = 0;
    for (; done + PSD_SQUARE_LANES <= width; done += PSD_SQUARE_LANES)
#pragma GCC unroll 1
        for (size_t lane = 0; lane < PSD_SQUARE_LANES; lane++)
            lanes[lane] += psd_rule_square(kind, (uint32_t)(done + lane), sum[done + lane]);
    sums->squares = ((lanes[0] + lanes[4]) + (lanes[1] + lanes[5])) +
                    ((lanes[2] + lanes[6]) + (lanes[3] + lanes[7]));
    for (; done < width; done++)
        sums->squares += psd_rule_square(kind, (uint32_t)done, sum[done]);
    if (kind == PSD_CTR)
        memcpy(sums->head, sum, sizeof sums->head);

    psd_visit visit;
    memset(&visit, 0, sizeof visit);
    psd_visit_load(kind, rule, row, &visit);
    if (!psd_visit_decide(kind, rule, sums, &visit))
        return false;
    const psd_rule constants = *rule; /* which the stores below cannot then alias */
    float *first = row + (psd_moments_of(kind) > 0 ? width : 0);
    float *second = first + (psd_moments_of(kind) > 1 ? width : 0);
    const uint32_t learning = visit.learns ? width : 0;
#pragma GCC unroll 1
    for (uint32_t column = 0; column < learning; column++)
        psd_visit_element(kind, &constants, &visit, column, sum[column], row + column,
                          first + column, second + column);
    psd_visit_store(kind, rule, &visit, row);
    return true;
}

/* The same, with a loop compiled for each kind. */
PSD_INLINE bool psd_rule_apply(const psd_rule *rule, psd_sums *sums, float *sum, float *row)
{
    switch (rule->kind) {
    case PSD_SGD:
        return psd_row_update(PSD_SGD, rule, sums, sum, row);
    case PSD_ADAGRAD:
        return psd_row_update(PSD_ADAGRAD, rule, sums, sum, row);
    case PSD_ROWWISE_ADAGRAD:
        return psd_row_update(PSD_ROWWISE_ADAGRAD, rule, sums, sum, row);
    case PSD_ADAM:
        return psd_row_update(PSD_ADAM, rule, sums, sum, row);
    case PSD_CTR:
        return psd_row_update(PSD_CTR, rule, sums, sum, row);
    default:
        return psd_row_update(PSD_SUMS, rule, sums, sum, row);
    }
}
#endif

#endif
