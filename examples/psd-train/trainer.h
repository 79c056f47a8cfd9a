/* trainer.h: one whole run, with its own client, files and threads. It keeps no global state. */
#ifndef TRAIN_TRAINER_H
#define TRAIN_TRAINER_H

#include <stdatomic.h>

#include "report.h"

/* Trains, evaluates and saves. Once *stop is set, it ends the steps under way, saves and fails. */
int trainer_run(const options *o, const atomic_int *stop, report *progress, run_result *out,
                failure *why);

#endif
