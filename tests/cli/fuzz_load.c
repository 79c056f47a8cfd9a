/* fuzz_load.c: gives one input to every reader of psctl load. Each refuses it, or ends after no
 * more rows than the input has bytes. What text yields is finite. */
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

#include "cli/manifest.h"
#include "tests/fuzz/fuzz.h"

static void read_rows(const file_format *format, const file_options *options, file_shape shape,
                      size_t size)
{
    row_reader *reader;
    if (format->open(options, &shape, &reader) < 0)
        return;
    if (!shape.width || shape.width > PSD_MAX_WIDTH)
        abort();
    psd_changes batch;
    size_t rows = 0;
    while (reader->next(reader, &batch) == 0 && batch.rows.count + batch.deleted_count) {
        rows += batch.rows.count + batch.deleted_count;
        for (size_t i = 0; i < batch.rows.count * shape.width; i++)
            if (!isfinite(batch.rows.weights[i]) && format != &safetensors_format)
                abort();
    }
    if (rows > size)
        abort();
    reader->close(reader);
}

static void read_manifest(json_t *manifest)
{
    json_t *tables = json_object_get(manifest, "tables");
    manifest_entry entry;
    for (size_t i = 0; i < json_array_size(tables); i++)
        if (manifest_entry_parse(json_array_get(tables, i), &entry) == 0 && entry.file &&
            strchr(entry.file, '/'))
            abort();
    json_decref(manifest);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    char path[32];
    int fd = memfd_create("input", 0);
    file_options options = {
        .path = path, .decimal_comma = size % 4 == 3, .steps_per_day = size % 2};
    if (write(fd, data, size) != (ssize_t)size || psd_pool_open(1, &options.pool) < 0)
        abort();
    snprintf(path, sizeof path, "/proc/self/fd/%d", fd);
    file_shape shape = {PSD_CTR, size % 3 ? 0 : 5, .state = size % 5 == 0};
    read_rows(&text_format, &options, shape, size);
    read_rows(&paddle_format, &options, shape, size);
    read_rows(&safetensors_format, &options, shape, size);
    json_t *manifest;
    if (manifest_find(path, &safetensors_format, &manifest) == 0)
        read_manifest(manifest);
    read_manifest(json_loadb((const char *)data, size, 0, NULL));
    psd_pool_close(options.pool);
    close(fd);
    return 0;
}
