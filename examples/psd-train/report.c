#include "report.h"

#include <errno.h>
#include <inttypes.h>
#include <jansson.h>
#include <math.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

void report_init(report *r, const options *o)
{
    *r = (report){.options = o, .terminal = isatty(STDERR_FILENO), .progress_time = seconds_now()};
}

/* On a terminal, the progress line is overwritten by whatever comes next. */
static void erase_progress(report *r)
{
    if (r->line_open)
        fputs("\r\033[K", stderr);
    r->line_open = false;
}

void report_fini(report *r)
{
    erase_progress(r);
    free(r->passes.items);
}

void report_note(report *r, const char *template, ...)
{
    erase_progress(r);
    va_list arguments;
    va_start(arguments, template);
    vfprintf(stderr, template, arguments);
    va_end(arguments);
    fputc('\n', stderr);
}

bool report_wants_progress(const report *r)
{
    return seconds_now() - r->progress_time >= (r->terminal ? 0.25 : 10);
}

static void print_training(FILE *to, const pass_result *p)
{
    fprintf(to, "pass %u: %" PRIu64 " examples, %.0f/s, loss %.5f, hits %.1f%%/%.1f%%", p->epoch,
            p->examples, p->examples_per_second, p->logloss, 100 * p->device_hit_rate,
            100 * p->host_hit_rate);
}

void report_progress(report *r, const pass_result *so_far)
{
    erase_progress(r);
    print_training(stderr, so_far);
    if (!r->terminal)
        fputc('\n', stderr);
    r->line_open = r->terminal;
    r->progress_time = seconds_now();
}

void report_pass(report *r, const pass_result *pass)
{
    FILE *to = r->options->json ? stderr : stdout;
    APPEND(r->passes, *pass);
    erase_progress(r);
    if (pass->examples) {
        print_training(to, pass);
        fputc('\n', to);
    }
    if (pass->test_examples) {
        fprintf(to, "  test: %" PRIu64 " examples, log-loss %.5f, ", pass->test_examples,
                pass->test_logloss);
        if (isnan(pass->test_auc))
            fputs("no AUC, as all labels are the same\n", to);
        else
            fprintf(to, "AUC %.5f\n", pass->test_auc);
    }
    fflush(to);
}

static json_t *number_if(bool known, double value)
{
    return known && isfinite(value) ? json_real(value) : json_null();
}

static json_t *test_json(const pass_result *p)
{
    return json_pack("{so so sI}", "auc", number_if(p->test_examples, p->test_auc), "logloss",
                     number_if(p->test_examples, p->test_logloss), "test_examples",
                     (json_int_t)p->test_examples);
}

static json_t *pass_json(const pass_result *p)
{
    json_t *pass =
        json_pack("{sI sI sf sf sf sf sf}", "epoch", (json_int_t)p->epoch, "examples",
                  (json_int_t)p->examples, "train_logloss", p->logloss, "seconds", p->seconds,
                  "examples_per_second", p->examples_per_second, "device_hit_rate",
                  p->device_hit_rate, "host_hit_rate", p->host_hit_rate);
    json_object_update_new(pass, test_json(p));
    return pass;
}

static json_t *stats_json(const psd_stats *stats)
{
    json_t *object = json_pack("{sf sf}", "device_hit_rate", stats->device_hit_rate,
                               "host_hit_rate", stats->host_hit_rate);
#define ADD_STAT(name, help)                                                                       \
    json_object_set_new(object, #name, json_integer((json_int_t)stats->name));
    PSD_STATS(ADD_STAT)
#undef ADD_STAT
    return object;
}

static void print_json(const report *r, const run_result *run)
{
    json_t *passes = json_array(), *tables = json_object();
    for (size_t i = 0; i < r->passes.count; i++) {
        if (r->passes.items[i].examples)
            json_array_append_new(passes, pass_json(&r->passes.items[i]));
    }
    for (const table_stats *t = run->stats.tables; t < run->stats.tables + run->stats.count; t++)
        json_object_set_new(tables, t->name, stats_json(&t->stats));
    json_t *all = test_json(&r->passes.items[r->passes.count - 1]);
    json_object_update_new(all, json_pack("{ss ss sI sf so so}", "model",
                                          model_names[r->options->model.kind], "device",
                                          run->device, "steps", (json_int_t)run->steps, "seconds",
                                          run->seconds, "passes", passes, "tables", tables));
    json_dumpf(all, stdout, JSON_REAL_PRECISION(10));
    putchar('\n');
    json_decref(all);
}

int report_end(report *r, const run_result *run, failure *why)
{
    if (r->options->json)
        print_json(r, run);
    if (fflush(stdout) || ferror(stdout))
        return fail(why, "cannot write the results: %s", strerror(errno));
    return 0;
}
