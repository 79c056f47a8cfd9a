/* trainer.c: passes and checkpoints. Each worker has a client, and in a training pass a thread.
 * The first also evaluates and reports. */
#include "trainer.h"

#include <inttypes.h>
#include <math.h>
#include <pthread.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "feed.h"
#include "position.h"
#include "score.h"

typedef struct worker {
    struct trainer *trainer;
    uint32_t number;
    psd_client *client;
    model *model;
    uint64_t step;
    bool mid_step; /* the tables may hold part of a step, and must not be saved */
    pthread_t thread;
} worker;

typedef struct trainer {
    const options *options;
    const atomic_int *stop;
    report *report;
    source train, test;
    worker workers[MAX_WORKERS];
    uint64_t first_step;

    pthread_mutex_t lock; /* of what follows, while workers run */
    pthread_cond_t turn_taken;
    feed *batches; /* NULL once they have ended */
    uint64_t dealt, dealt_checksum;
    position at;
    bool failed;
    failure why;        /* the first */
    atomic_bool broken; /* a worker has dropped out, so the others must not wait for it */

    /* The pass under way, and how things stood when this run took it up. */
    pass_result pass;
    ranking *ranking;
    double start_time;
    position start;
    psd_stats start_lookups;
} trainer;

static int open_sources(trainer *t, failure *why)
{
    const options *o = t->options;
    if (o->train) {
        TRY(source_init(&t->train, o->train, &o->format, (selection){o->holdout, false}, why));
        if (!reader_can_rewind(t->train.reader) && (o->epochs > 1 || o->holdout))
            return fail(why, "%s can be read only once, so it takes neither --epochs nor --holdout",
                        o->train);
    }
    if (o->test || o->holdout) {
        const char *path = o->test ? o->test : o->train;
        if (o->train && !strcmp(path, "-") && !strcmp(o->train, "-"))
            return fail(why, "standard input cannot serve for both training and testing");
        TRY(source_init(&t->test, path, &o->format, (selection){o->holdout, true}, why));
        if (!reader_can_rewind(t->test.reader) && o->epochs > 1)
            return fail(why, "%s can be read only once, but is needed after each pass", path);
        TRY(source_check_columns(&t->train, &t->test, why));
    }
    return 0;
}

/* Sums the lookups of the tables but the bias, whose one row always hits. */
static int count_lookups(trainer *t, psd_stats *sum, failure *why)
{
    model_stats all;
    TRY(model_read_stats(t->workers->model, &all, why));
    *sum = (psd_stats){0};
    for (uint32_t i = 1; i < all.count; i++) {
        sum->distinct_keys += all.tables[i].stats.distinct_keys;
        sum->device_hits += all.tables[i].stats.device_hits;
        sum->host_hits += all.tables[i].stats.host_hits;
    }
    return 0;
}

static double ratio(double part, double whole)
{
    return whole > 0 ? part / whole : 0;
}

static int measure_pass(trainer *t, failure *why)
{
    psd_stats now;
    TRY(count_lookups(t, &now, why));
    double keys = (double)(now.distinct_keys - t->start_lookups.distinct_keys);
    double device_hits = (double)(now.device_hits - t->start_lookups.device_hits);
    double host_hits = (double)(now.host_hits - t->start_lookups.host_hits);
    double seconds = seconds_now() - t->start_time;
    t->pass = (pass_result){.epoch = t->at.epoch,
                            .examples = t->at.examples,
                            .logloss = ratio(t->at.loss, (double)t->at.examples),
                            .seconds = seconds,
                            .examples_per_second =
                                ratio((double)(t->at.examples - t->start.examples), seconds),
                            .device_hit_rate = ratio(device_hits, keys),
                            .host_hit_rate = ratio(host_hits, keys - device_hits)};
    return 0;
}

static void note_failure_locked(trainer *t, const failure *why)
{
    if (!t->failed)
        t->why = *why;
    t->failed = true;
    t->batches = NULL;
    pthread_cond_broadcast(&t->turn_taken);
}

static int training_step(worker *w, failure *why)
{
    trainer *t = w->trainer;
    const options *o = t->options;
    predictions p;
    TRY(model_pull(w->model, why));
    w->mid_step = true;
    TRY(model_step(w->model, &p, why));
    double loss = loss_sum(&p);
    if (!isfinite(loss))
        return fail(why, "the model diverged in step %" PRIu64 "; try a lower --rate", w->step + 1);
    pthread_mutex_lock(&t->lock);
    t->at.examples += p.count;
    t->at.checksum = p.checksum;
    t->at.loss += loss;
    /* Several workers stand at no one place in the file, so they resume where the pass began. */
    position saved = o->workers > 1 ? t->start : t->at;
    pthread_mutex_unlock(&t->lock);
    TRY(from_psd(psd_step(w->client, ++w->step, &saved, sizeof saved), why));
    w->mid_step = false;
    if (w->number)
        return 0;

    if (o->checkpoint_every && w->step % o->checkpoint_every == 0)
        TRY(from_psd(psd_checkpoint_begin(w->client, NULL), why));
    if (report_wants_progress(t->report)) {
        pthread_mutex_lock(&t->lock);
        int rc = measure_pass(t, why);
        pthread_mutex_unlock(&t->lock);
        TRY(rc);
        report_progress(t->report, &t->pass);
    }
    return 0;
}

static int test_step(worker *w, failure *why)
{
    trainer *t = w->trainer;
    predictions p;
    TRY(model_pull(w->model, why));
    TRY(model_step(w->model, &p, why));
    t->pass.test_examples += p.count;
    t->pass.test_logloss += loss_sum(&p);
    ranking_add(t->ranking, &p);
    return 0;
}

/* Synchronous workers take the batches in turn, so that a run repeats. Others take one each, and
 * then as many as they can. */
static bool must_wait_locked(const worker *w)
{
    const trainer *t = w->trainer;
    const options *o = t->options;
    return t->batches && t->dealt % o->workers != w->number &&
           (o->client.mode == PSD_MODE_SYNCHRONOUS || t->dealt < o->workers);
}

/* Returns 1 if there was a batch. Bad input ends the batches, and is reported after the pass. */
static int queue_batch(worker *w, bool training, failure *why)
{
    trainer *t = w->trainer;
    const batch *next = NULL;
    pthread_mutex_lock(&t->lock);
    while (training && must_wait_locked(w))
        pthread_cond_wait(&t->turn_taken, &t->lock);
    if (t->batches && (*t->stop ? fail(why, "interrupted") : feed_next(t->batches, &next, why)) < 0)
        note_failure_locked(t, why);
    int rc = 0;
    if (next) {
        rc = model_queue(w->model, next, training, why) < 0 ? -1 : 1;
        t->dealt++;
        t->dealt_checksum = next->checksum;
    } else {
        t->batches = NULL;
    }
    pthread_cond_broadcast(&t->turn_taken);
    pthread_mutex_unlock(&t->lock);
    return rc;
}

/* Keeps `lookahead` batches queued beyond the one that steps. The batches before a bad line all get
 * their step, so where training stops does not depend on the look-ahead. */
static int run_batches(worker *w, bool training, failure *why)
{
    for (int more = 1; more || model_queued(w->model);) {
        if (more && model_queued(w->model) <= w->trainer->options->lookahead) {
            more = queue_batch(w, training, why);
            TRY(more);
        } else {
            TRY(training ? training_step(w, why) : test_step(w, why));
        }
    }
    if (!training)
        return 0;
    TRY(from_psd(psd_finish_pass(w->client), why));
    return from_psd(psd_last_step(w->client, &w->step, NULL, NULL), why);
}

static void drop_out(trainer *t, const failure *why)
{
    pthread_mutex_lock(&t->lock);
    note_failure_locked(t, why);
    pthread_mutex_unlock(&t->lock);
    t->broken = t->options->workers > 1;
}

static bool is_broken(void *t)
{
    return ((const trainer *)t)->broken;
}

static void *work(void *context)
{
    worker *w = context;
    failure why;
    if (run_batches(w, true, &why) < 0)
        drop_out(w->trainer, &why);
    return NULL;
}

static int run_source(trainer *t, source *s, failure *why)
{
    const bool training = s == &t->train;
    feed *batches;
    TRY(feed_open(s, t->options->batch, &batches, why));
    t->batches = batches;
    t->dealt = 0;
    t->dealt_checksum = t->at.checksum;
    uint32_t started = 1;
    int rc = 0;
    while (training && rc == 0 && started < t->options->workers) {
        int error = pthread_create(&t->workers[started].thread, NULL, work, &t->workers[started]);
        rc = error ? fail(why, "cannot start a worker: %s", strerror(error)) : 0;
        started += !error;
    }
    if (rc < 0 || run_batches(t->workers, training, why) < 0)
        drop_out(t, why);
    while (--started)
        pthread_join(t->workers[started].thread, NULL);
    feed_close(batches);
    if (t->failed)
        *why = t->why;
    return t->failed ? -1 : 0;
}

/* Now the workers do stand at one place. A shared one has yet to see the others' last changes. */
static int gather_workers(trainer *t, failure *why)
{
    t->at.checksum = t->dealt_checksum;
    for (worker *w = t->workers; w < t->workers + t->options->workers; w++) {
        TRY(from_psd(psd_step(w->client, w->step, &t->at, sizeof t->at), why));
        if (t->options->client.mode == PSD_MODE_SHARED)
            TRY(from_psd(psd_finish_pass(w->client), why));
    }
    return 0;
}

static int train_pass(trainer *t, failure *why)
{
    TRY(position_seek(&t->at, &t->train, why));
    TRY(count_lookups(t, &t->start_lookups, why));
    t->start_time = seconds_now();
    t->start = t->at;
    TRY(run_source(t, &t->train, why));
    if (!t->at.examples)
        return fail(why, "%s has no examples", t->train.path);
    if (t->options->workers > 1)
        TRY(gather_workers(t, why));
    return measure_pass(t, why);
}

static int test_pass(trainer *t, failure *why)
{
    TRY(source_restart(&t->test, why));
    t->ranking = ranking_open();
    int rc = run_source(t, &t->test, why);
    t->pass.test_auc = ranking_auc(t->ranking);
    ranking_close(t->ranking);
    TRY(rc);
    if (!t->pass.test_examples)
        return fail(why, "%s has no examples to test on", t->test.path);
    t->pass.test_logloss /= (double)t->pass.test_examples;
    if (!isfinite(t->pass.test_logloss))
        return fail(why, "the model has diverged; train it with a lower --rate");
    return 0;
}

static int run_passes(trainer *t, failure *why)
{
    for (;;) {
        if (t->train.path)
            TRY(train_pass(t, why));
        if (t->test.path)
            TRY(test_pass(t, why));
        report_pass(t->report, &t->pass);
        if (t->at.epoch == t->options->epochs)
            return 0;
        t->at.epoch++;
        t->at.examples = t->at.checksum = 0;
        t->at.loss = 0;
    }
}

static int open_client(worker *w, failure *why)
{
    const options *o = w->trainer->options;
    psd_options own = o->client;
    char gpu[32];
    snprintf(gpu, sizeof gpu, "cuda:%u", o->gpus[w->number]);
    if (o->gpu_count)
        own.device = w->number < o->gpu_count ? gpu : "cpu";
    if (own.mode == PSD_MODE_SYNCHRONOUS) {
        own.rank = w->number;
        own.ranks = o->workers;
    }
    if (o->workers > 1) {
        long share = sysconf(_SC_NPROCESSORS_ONLN) / o->workers;
        own.threads = share < 1 ? 1 : share < 8 ? (uint32_t)share : 0;
        own.local_ranks = o->workers;
        own.interrupted = is_broken;
        own.interrupted_context = w->trainer;
    }
    return from_psd(psd_open(&own, &w->client), why);
}

static int open_workers(trainer *t, failure *why)
{
    const options *o = t->options;
    for (uint32_t number = 0; number < o->workers; number++) {
        worker *w = &t->workers[number];
        *w = (worker){.trainer = t, .number = number};
        TRY(open_client(w, why));
        int rc = position_find(w->client, o, &w->step, &t->at, why);
        t->first_step = t->workers->step;
        TRY(rc);
        TRY(model_open(w->client, &o->model, o->lookahead, &w->model, why));
    }
    if (t->at.examples)
        report_note(t->report, "resuming after step %" PRIu64 ", example %" PRIu64 " of pass %u",
                    t->first_step, t->at.examples, t->at.epoch);
    report_note(t->report, "%s %s on %s", o->train ? "training" : "evaluating",
                model_names[o->model.kind], psd_device(t->workers->client));
    for (uint32_t number = 1; number < o->workers; number++)
        report_note(t->report, "  and on %s", psd_device(t->workers[number].client));
    return 0;
}

/* The first worker goes last: it may be running a local server, and its step is the job's. */
static int close_workers(trainer *t, bool save, failure *why)
{
    int rc = 0;
    for (uint32_t number = t->options->workers; number--;) {
        worker *w = &t->workers[number];
        if (w->model)
            model_close(w->model);
        if (save && rc == 0)
            rc = from_psd(psd_close(w->client), why);
        else
            psd_abandon(w->client);
    }
    return rc;
}

/* Whole steps are worth saving even after a failure, which stays the one that is reported. */
static int run_workers(trainer *t, run_result *out, failure *why)
{
    const worker *first = t->workers;
    if (open_workers(t, why) == 0 && run_passes(t, why) == 0 &&
        model_read_stats(first->model, &out->stats, why) == 0) {
        snprintf(out->device, sizeof out->device, "%s", psd_device(first->client));
        out->steps = first->step;
        return close_workers(t, true, why);
    }
    bool save = !t->broken && !first->mid_step && first->step != t->first_step;
    failure later;
    if (close_workers(t, save, &later) < 0)
        report_note(t->report, "could not save step %" PRIu64 ": %s", first->step, later.message);
    else if (save)
        report_note(t->report, "saved step %" PRIu64 "; --resume goes on from there", first->step);
    return -1;
}

int trainer_run(const options *o, const atomic_int *stop, report *progress, run_result *out,
                failure *why)
{
    trainer t = {.options = o,
                 .stop = stop,
                 .report = progress,
                 .lock = PTHREAD_MUTEX_INITIALIZER,
                 .turn_taken = PTHREAD_COND_INITIALIZER};
    double start = seconds_now();
    int rc = open_sources(&t, why);
    if (rc == 0)
        rc = run_workers(&t, out, why);
    source_fini(&t.test);
    source_fini(&t.train);
    out->seconds = seconds_now() - start;
    return rc;
}
