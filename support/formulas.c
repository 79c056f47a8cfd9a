#include "support/formulas.h"

#include <math.h>

static double ctr_score(const psd_optimizer *optimizer, double shows, double clicks)
{
    return optimizer->ctr.nonclick_weight * (shows - clicks) + optimizer->ctr.click_weight * clicks;
}

static void ctr_step(psd_ctr_part part, const double *sum, double factor, uint32_t count, double *x,
                     double *g2sum)
{
    double rate = part.rate * sqrt(part.initial_g2sum / (part.initial_g2sum + *g2sum));
    for (uint32_t i = 0; i < count; i++) {
        double u = factor * sum[i];
        x[i] = fmin(fmax(x[i] + rate * u, part.min), part.max);
        *g2sum += u * u / count;
    }
}

static void update_ctr(const support_push *push, const double *sum, int32_t slot_id, double *row)
{
    enum { SLOT, DELTA, SCALAR_G2SUM, VECTOR_G2SUM, HAS_VECTOR };
    const psd_optimizer *optimizer = &push->optimizer;
    double *state = row + push->width;
    double factor = -push->batch_size * push->scale / sum[0];
    state[SLOT] = slot_id;
    state[DELTA] += ctr_score(optimizer, sum[0], sum[1]);
    row[0] += sum[0];
    row[1] += sum[1];
    ctr_step(optimizer->ctr.scalar, sum + 2, factor, 1, row + 2, &state[SCALAR_G2SUM]);
    if (state[HAS_VECTOR] != 0)
        ctr_step(optimizer->ctr.vector, sum + 3, factor, push->width - 3, row + 3,
                 &state[VECTOR_G2SUM]);
    else if (ctr_score(optimizer, row[0], row[1]) >= optimizer->ctr.threshold)
        state[HAS_VECTOR] = 1;
}

void support_update_row(const support_push *push, const double *sum, int32_t slot_id, double *row)
{
    const psd_optimizer *o = &push->optimizer;
    if (o->kind == PSD_CTR) {
        update_ctr(push, sum, slot_id, row);
        return;
    }
    double *state = row + push->width;
    double t = (double)push->number;
    double rate = o->rate / (1 + (t - 1) * o->rate_decay);
    if (o->kind == PSD_ADAM)
        rate *= sqrt(1 - pow(o->beta2, t)) / (1 - pow(o->beta1, t));
    for (uint32_t i = 0; o->kind == PSD_ROWWISE_ADAGRAD && i < push->width; i++)
        state[0] += pow(sum[i] * push->scale, 2) / push->width;
    for (uint32_t i = 0; i < push->width; i++) {
        double g = sum[i] * push->scale;
        if (o->kind == PSD_ADAGRAD) {
            state[i] += g * g;
            g /= sqrt(state[i]) + o->epsilon;
        } else if (o->kind == PSD_ROWWISE_ADAGRAD) {
            g /= sqrt(state[0]) + o->epsilon;
        } else if (o->kind == PSD_ADAM) {
            double *second = state + push->width;
            state[i] = o->beta1 * state[i] + (1 - o->beta1) * g;
            second[i] = o->beta2 * second[i] + (1 - o->beta2) * g * g;
            g = state[i] / (sqrt(second[i]) + o->epsilon);
        }
        row[i] -= rate * g;
    }
}
