/* feed.c: threads take turns to read a batch's text, then parse side by side into a ring.
 *
 * Batch n uses place n % PLACES, so the order never depends on the threads. */
#include "feed.h"

#include <pthread.h>
#include <sched.h>
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>

#define MAX_THREADS 8
#define PLACES (MAX_THREADS + 4)

typedef struct place {
    bool ready;
    int rc;
    failure why;
    batch batch; /* without examples, the end */
} place;

struct feed {
    uint32_t batch_size, thread_count;
    pthread_t threads[MAX_THREADS];

    pthread_mutex_t turn; /* guards the next three; taken before `lock` */
    source *source;
    uint64_t started;
    bool ended;

    pthread_mutex_t lock; /* guards the next two, and each place's `ready` */
    uint64_t returned;    /* batches that the consumer has finished with */
    bool closing;
    pthread_cond_t freed, filled;

    bool lent; /* the consumer holds batch number `returned` */
    place places[PLACES];
};

static bool wait_for_room(feed *f)
{
    pthread_mutex_lock(&f->lock);
    while (!f->closing && f->started - f->returned == PLACES)
        pthread_cond_wait(&f->freed, &f->lock);
    bool open = !f->closing;
    pthread_mutex_unlock(&f->lock);
    return open;
}

static place *read_in_turn(feed *f, records *text)
{
    place *p = NULL;
    pthread_mutex_lock(&f->turn);
    if (!f->ended && wait_for_room(f)) {
        p = &f->places[f->started++ % PLACES];
        p->rc = source_read(f->source, f->batch_size, text, &p->why);
        f->ended = p->rc < 0 || !text->lines.count;
    }
    pthread_mutex_unlock(&f->turn);
    return p;
}

static void *work(void *argument)
{
    feed *f = argument;
    records text = {0};
    for (place *p; (p = read_in_turn(f, &text));) {
        if (p->rc == 0)
            p->rc = source_parse(f->source, &text, &p->batch, &p->why);
        pthread_mutex_lock(&f->lock);
        p->ready = true;
        pthread_cond_signal(&f->filled);
        pthread_mutex_unlock(&f->lock);
    }
    records_fini(&text);
    return NULL;
}

int feed_open(source *s, uint32_t batch_size, feed **out, failure *why)
{
    feed *f = allocate(1, sizeof *f);
    f->source = s;
    f->batch_size = batch_size;
    pthread_mutex_init(&f->turn, NULL);
    pthread_mutex_init(&f->lock, NULL);
    pthread_cond_init(&f->freed, NULL);
    pthread_cond_init(&f->filled, NULL);

    cpu_set_t cores;
    int threads = sched_getaffinity(0, sizeof cores, &cores) ? MAX_THREADS : CPU_COUNT(&cores);
    for (; (int)f->thread_count < MIN(threads, MAX_THREADS); f->thread_count++) {
        int error = pthread_create(&f->threads[f->thread_count], NULL, work, f);
        if (error) {
            feed_close(f);
            return fail(why, "cannot start a thread to read %s: %s", s->path, strerror(error));
        }
    }
    *out = f;
    return 0;
}

void feed_close(feed *f)
{
    pthread_mutex_lock(&f->lock);
    f->closing = true;
    pthread_cond_signal(&f->freed);
    pthread_mutex_unlock(&f->lock);
    for (uint32_t i = 0; i < f->thread_count; i++)
        pthread_join(f->threads[i], NULL);
    for (size_t i = 0; i < PLACES; i++)
        free(f->places[i].batch.block.items);
    pthread_cond_destroy(&f->filled);
    pthread_cond_destroy(&f->freed);
    pthread_mutex_destroy(&f->lock);
    pthread_mutex_destroy(&f->turn);
    free(f);
}

int feed_next(feed *f, const batch **out, failure *why)
{
    pthread_mutex_lock(&f->lock);
    if (f->lent) {
        f->places[f->returned++ % PLACES].ready = false;
        pthread_cond_signal(&f->freed);
    }
    place *p = &f->places[f->returned % PLACES];
    while (!p->ready)
        pthread_cond_wait(&f->filled, &f->lock);
    pthread_mutex_unlock(&f->lock);
    f->lent = true;
    if (p->rc < 0)
        *why = p->why;
    *out = p->rc == 0 && p->batch.examples ? &p->batch : NULL;
    return p->rc;
}
