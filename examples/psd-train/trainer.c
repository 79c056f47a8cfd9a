#include "trainer.h"

#include <inttypes.h>
#include <math.h>
#include <stdio.h>
#include <string.h>

#include "feed.h"
#include "position.h"
#include "score.h"

typedef struct trainer {
    const options *options;
    const atomic_int *stop;
    report *report;
    source train, test;
    psd_client *client;
    model *model;
    uint64_t first_step, step;
    position at;
    bool mid_step; /* the tables may hold part of a step, and must not be saved */

    /* The pass under way, and how things stood when this run took it up. */
    pass_result pass;
    ranking *ranking;
    double start_time;
    uint64_t start_examples;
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
    TRY(model_read_stats(t->model, &all, why));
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
                                ratio((double)(t->at.examples - t->start_examples), seconds),
                            .device_hit_rate = ratio(device_hits, keys),
                            .host_hit_rate = ratio(host_hits, keys - device_hits)};
    return 0;
}

static int training_step(trainer *t, failure *why)
{
    predictions p;
    TRY(model_pull(t->model, why));
    t->mid_step = true;
    TRY(model_step(t->model, &p, why));
    t->at.examples += p.count;
    t->at.checksum = p.checksum;
    t->at.loss += loss_sum(&p);
    if (!isfinite(t->at.loss))
        return fail(why, "the model diverged in step %" PRIu64 "; try a lower --rate", t->step + 1);
    TRY(from_psd(psd_step(t->client, ++t->step, &t->at, sizeof t->at), why));
    t->mid_step = false;

    if (t->options->checkpoint_every && t->step % t->options->checkpoint_every == 0)
        TRY(from_psd(psd_checkpoint_begin(t->client, NULL), why));
    if (report_wants_progress(t->report)) {
        TRY(measure_pass(t, why));
        report_progress(t->report, &t->pass);
    }
    return 0;
}

static int test_step(trainer *t, failure *why)
{
    predictions p;
    TRY(model_pull(t->model, why));
    TRY(model_step(t->model, &p, why));
    t->pass.test_examples += p.count;
    t->pass.test_logloss += loss_sum(&p);
    ranking_add(t->ranking, &p);
    return 0;
}

/* Keeps `lookahead` batches queued beyond the one that steps. The batches before a bad line all get
 * their step, so where training stops does not depend on the look-ahead. */
static int run_batches(trainer *t, feed *batches, bool training, failure *why)
{
    int input = 0;
    for (bool more = true; more || model_queued(t->model);) {
        if (more && model_queued(t->model) <= t->options->lookahead) {
            const batch *next = NULL;
            input = *t->stop ? fail(why, "interrupted") : feed_next(batches, &next, why);
            more = next != NULL;
            if (more)
                TRY(model_queue(t->model, next, training, why));
        } else {
            TRY(training ? training_step(t, why) : test_step(t, why));
        }
    }
    return input;
}

static int run_source(trainer *t, source *s, failure *why)
{
    feed *batches;
    TRY(feed_open(s, t->options->batch, &batches, why));
    int rc = run_batches(t, batches, s == &t->train, why);
    feed_close(batches);
    return rc;
}

static int train_pass(trainer *t, failure *why)
{
    TRY(position_seek(&t->at, &t->train, why));
    TRY(count_lookups(t, &t->start_lookups, why));
    t->start_time = seconds_now();
    t->start_examples = t->at.examples;
    TRY(run_source(t, &t->train, why));
    if (!t->at.examples)
        return fail(why, "%s has no examples", t->train.path);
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

static int run_model(trainer *t, run_result *out, failure *why)
{
    const options *o = t->options;
    TRY(position_find(t->client, o, &t->step, &t->at, why));
    t->first_step = t->step;
    snprintf(out->device, sizeof out->device, "%s", psd_device(t->client));
    TRY(model_open(t->client, &o->model, o->lookahead, &t->model, why));
    if (t->at.examples)
        report_note(t->report, "resuming after step %" PRIu64 ", example %" PRIu64 " of pass %u",
                    t->step, t->at.examples, t->at.epoch);
    report_note(t->report, "%s %s on %s", o->train ? "training" : "evaluating",
                model_names[o->model.kind], out->device);
    int rc = run_passes(t, why);
    if (rc == 0)
        rc = model_read_stats(t->model, &out->stats, why);
    model_close(t->model);
    out->steps = t->step;
    return rc;
}

/* Whole steps are worth saving even after a failure, which stays the one that is reported. */
static int run_client(trainer *t, run_result *out, failure *why)
{
    TRY(from_psd(psd_open(&t->options->client, &t->client), why));
    if (run_model(t, out, why) == 0)
        return from_psd(psd_close(t->client), why);
    if (t->mid_step || t->step == t->first_step)
        psd_abandon(t->client);
    else if (psd_close(t->client) == 0)
        report_note(t->report, "saved step %" PRIu64 "; --resume goes on from there", t->step);
    else
        report_note(t->report, "could not save step %" PRIu64 ": %s", t->step, psd_last_error());
    return -1;
}

int trainer_run(const options *o, const atomic_int *stop, report *progress, run_result *out,
                failure *why)
{
    trainer t = {.options = o, .stop = stop, .report = progress};
    double start = seconds_now();
    int rc = open_sources(&t, why);
    if (rc == 0)
        rc = run_client(&t, out, why);
    source_fini(&t.test);
    source_fini(&t.train);
    out->seconds = seconds_now() - start;
    return rc;
}
