#include "score.h"

#include <math.h>
#include <stdlib.h>

#define LOGIT_LIMIT 32
#define BINS_PER_UNIT (1 << 15)
#define BINS (2 * LOGIT_LIMIT * BINS_PER_UNIT + 1)

struct ranking {
    size_t lowest, highest; /* bins in use; the pages of the others are never touched */
    uint64_t counts[BINS][2];
};

double loss_sum(const predictions *p)
{
    double total = 0;
    for (uint32_t i = 0; i < p->count; i++) {
        double logit = p->logits[i];
        total += fmax(logit, 0) - logit * p->labels[i] + log1p(exp(-fabs(logit)));
    }
    return total;
}

ranking *ranking_open(void)
{
    ranking *r = allocate(1, sizeof *r);
    r->lowest = BINS;
    return r;
}

void ranking_close(ranking *r)
{
    free(r);
}

void ranking_add(ranking *r, const predictions *p)
{
    for (uint32_t i = 0; i < p->count; i++) {
        double logit = fmin(fmax((double)p->logits[i], -LOGIT_LIMIT), LOGIT_LIMIT);
        size_t bin = (size_t)((logit + LOGIT_LIMIT) * BINS_PER_UNIT);
        r->counts[bin][p->labels[i] > 0]++;
        r->lowest = bin < r->lowest ? bin : r->lowest;
        r->highest = bin > r->highest ? bin : r->highest;
    }
}

double ranking_auc(const ranking *r)
{
    double negatives = 0, positives = 0, ordered_pairs = 0;
    for (size_t bin = r->lowest; bin <= r->highest; bin++) {
        double no = (double)r->counts[bin][0], yes = (double)r->counts[bin][1];
        ordered_pairs += yes * (negatives + no / 2);
        negatives += no;
        positives += yes;
    }
    return negatives > 0 && positives > 0 ? ordered_pairs / (negatives * positives) : NAN;
}
