/* psd-train-read: makes batches of a file as psd-train does, and only counts their examples.
 * train_files.py times it. */
#include <err.h>
#include <inttypes.h>
#include <stdio.h>
#include <string.h>

#include "examples/psd-train/feed.h"

#define BATCH 4096

int main(int argc, char **argv)
{
    format f = {0};
    while (argc == 3 && format_names[f.kind] && strcmp(argv[1], format_names[f.kind]) != 0)
        f.kind++;
    if (argc != 3 || !format_names[f.kind])
        errx(2, "usage: psd-train-read csv|criteo|slots FILE");

    source s;
    feed *batches;
    failure why;
    if (source_init(&s, argv[2], &f, (selection){0}, &why) < 0 ||
        feed_open(&s, BATCH, &batches, &why) < 0)
        errx(1, "%s", why.message);
    uint64_t examples = 0;
    for (const batch *next;; examples += next->examples) {
        if (feed_next(batches, &next, &why) < 0)
            errx(1, "%s", why.message);
        if (!next)
            break;
    }
    feed_close(batches);
    source_fini(&s);
    printf("%" PRIu64 "\n", examples);
    return 0;
}
