/* measure.h: times the training steps of one case. */
#ifndef PSD_BENCH_MEASURE_H
#define PSD_BENCH_MEASURE_H

#include "bench/workload.h"

enum { MAX_LOOKAHEAD = 64 };

typedef enum regime_kind { RESIDENT, HOST, REMOTE, REGIMES } regime_kind;

typedef struct bench_case {
    workload_options workload;
    regime_kind regime;
    double device_share, host_share; /* of the rows; 0: the regime's */
    size_t lookahead;
    size_t steps, warmup; /* 0: chosen to suit the workload */
    const char *device;
    uint32_t threads;
    cluster_options servers; /* of the remote regime */
} bench_case;

typedef struct measurement {
    workload load;
    support_path device;
    double device_share, host_share;
    size_t steps, warmup;
    double step_s, floor_s;
    double calls_s;        /* of each step, that the caller spent in the library */
    double pull_s, push_s; /* each alone on an idle device, with its rows there */
    double setup_s;
    psd_stats before, after;
    size_t wrong; /* sampled rows and outputs that differ from the reference */
} measurement;

#define GROWTH(m, counter) ((double)((m)->after.counter - (m)->before.counter))
#define PER_STEP(m, counter) (GROWTH(m, counter) / (double)(m)->steps)

/* Uses the last case's table again, if that leaves no trace in the result. */
measurement measure_case(const bench_case *chosen);

/* Closes the last case's client and servers. */
void end_measuring(void);

#endif
