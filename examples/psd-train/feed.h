/* feed.h: the rest of a source's batches, prepared on background threads and handed over in order.
 */
#ifndef TRAIN_FEED_H
#define TRAIN_FEED_H

#include "source.h"

typedef struct feed feed;

/* The source belongs to the feed until feed_close. */
int feed_open(source *s, uint32_t batch_size, feed **out, failure *why);
void feed_close(feed *f);

/* The next batch, valid until the next call, or NULL at the end. Do not call again after the end or
 * a failure. */
int feed_next(feed *f, const batch **out, failure *why);

#endif
