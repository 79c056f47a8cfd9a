/* psd-train: trains a click model on rows that live in psd. An example of the public interface.
 *
 * Text becomes batches in reader.c, header.c, parse.c, batch.c and source.c, on the threads of
 * feed.c. model.c holds the calls that make a step, and trainer.c the passes and checkpoints. */
#include <err.h>
#include <signal.h>
#include <stdlib.h>

#include "trainer.h"

static atomic_int stop_signal;

static void ask_to_stop(int number)
{
    stop_signal = number;
}

int main(int argc, char **argv)
{
    options o;
    options_parse(argc, argv, &o);

    /* The first signal saves the job, and a second of the same kind ends the process at once. */
    const struct sigaction action = {.sa_handler = ask_to_stop,
                                     .sa_flags = SA_RESTART | SA_RESETHAND};
    sigaction(SIGINT, &action, NULL);
    sigaction(SIGTERM, &action, NULL);
    signal(SIGPIPE, SIG_IGN); /* a reader that leaves must not cost the run */

    report progress;
    run_result result;
    failure why;
    report_init(&progress, &o);
    int rc = trainer_run(&o, &stop_signal, &progress, &result, &why);
    if (rc == 0)
        rc = report_end(&progress, &result, &why);
    report_fini(&progress);
    if (rc == 0)
        return EXIT_SUCCESS;
    warnx("%s", why.message);
    return stop_signal ? 128 + stop_signal : EXIT_FAILURE;
}
