/* Any file gives well-formed batches, or a printable message that names it.
 * The first byte chooses the format and the batch size, and the rest is the file. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "examples/psd-train/source.h"
#include "tests/fuzz/fuzz.h"

static void require(bool holds, const char *what)
{
    if (!holds) {
        fprintf(stderr, "it should hold that %s\n", what);
        abort();
    }
}

static void check_batch(const batch *b, uint32_t batch_size)
{
    const int32_t *offsets = (const int32_t *)(b->block.items + batch_offsets_at(b));
    const float *labels = (const float *)(b->block.items + batch_labels_at(b));
    const size_t bags = (size_t)b->fields * b->examples;
    require(b->examples <= batch_size && b->fields >= 1 && b->fields <= MAX_FIELDS,
            "the shape fits");
    require(offsets[0] == 0 && offsets[bags] == (int32_t)b->keys, "the bags hold every key");
    for (size_t i = 0; i < bags; i++)
        require(offsets[i] <= offsets[i + 1], "offsets rise");
    for (size_t i = 0; i < b->examples; i++)
        require(labels[i] == 0 || labels[i] == 1, "labels are 0 or 1");
    for (size_t i = 0; i < b->fields; i++)
        require(b->field_ids[i] >= 0 && b->field_ids[i] < PSD_MAX_SLOT_ID, "slot ids are legal");
}

static int read_all(source *s, uint32_t batch_size, failure *why)
{
    records text = {0};
    batch b = {0};
    int rc;
    while ((rc = source_read(s, batch_size, &text, why)) == 0 && text.lines.count &&
           (rc = source_parse(s, &text, &b, why)) == 0)
        check_batch(&b, batch_size);
    records_fini(&text);
    free(b.block.items);
    return rc;
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    if (!size)
        return 0;
    const format f = {.kind = (format_kind)(data[0] % 3),
                      .label = data[0] & 64 ? "y" : NULL,
                      .ignored_count = data[0] >> 7,
                      .ignored = {"c1"}};
    char path[64];
    int fd = memfd_create("input", 0);
    require(fd >= 0 && write(fd, data + 1, size - 1) == (ssize_t)size - 1, "the file is written");
    snprintf(path, sizeof path, "/proc/self/fd/%d", fd);

    source s;
    failure why = {""};
    if (source_init(&s, path, &f, (selection){0}, &why) < 0 ||
        read_all(&s, 1 + data[0] / 3 % 5, &why) < 0) {
        require(!strncmp(why.message, path, strlen(path)), "a message starts with the file");
        for (const char *c = why.message; *c; c++)
            require((unsigned char)*c >= ' ', "a message has no control characters");
    }
    source_fini(&s);
    close(fd);
    return 0;
}
