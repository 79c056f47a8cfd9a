/* score.h: log-loss and the area under the ROC curve, in constant memory. */
#ifndef TRAIN_SCORE_H
#define TRAIN_SCORE_H

#include "model.h"

/* The sum of the examples' log-losses. Not finite if a logit is not. */
double loss_sum(const predictions *p);

/* Counts of examples by logit and label. Logits within 2^-15 of each other may count as a tie, as
 * do those beyond 32 on the same side. */
typedef struct ranking ranking;

ranking *ranking_open(void);
void ranking_close(ranking *r);
void ranking_add(ranking *r, const predictions *p);

/* NaN unless both labels occur. */
double ranking_auc(const ranking *r);

#endif
