/* report.h: all that psd-train prints, but for errors. Progress goes to standard error. */
#ifndef TRAIN_REPORT_H
#define TRAIN_REPORT_H

#include "options.h"

typedef struct pass_result {
    uint32_t epoch;
    uint64_t examples; /* zero if there was no training */
    double logloss;    /* of each example before it was trained on */
    double seconds, examples_per_second;
    double device_hit_rate, host_hit_rate;
    uint64_t test_examples;
    double test_auc, test_logloss;
} pass_result;

typedef struct report {
    const options *options;
    bool terminal, line_open;
    double progress_time;
    ARRAY(pass_result) passes;
} report;

void report_init(report *r, const options *o);
void report_fini(report *r);

void report_note(report *r, const char *template, ...) __attribute__((format(printf, 2, 3)));
bool report_wants_progress(const report *r);
void report_progress(report *r, const pass_result *so_far);
void report_pass(report *r, const pass_result *pass);

typedef struct run_result {
    char device[32];
    uint64_t steps;
    double seconds;
    model_stats stats;
} run_result;

/* Prints the JSON object if it was asked for, and checks that all output was written. */
int report_end(report *r, const run_result *run, failure *why);

#endif
