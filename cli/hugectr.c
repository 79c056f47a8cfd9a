/* hugectr.c: HugeCTR's sparse model, a folder of two files without headers:
 * `key` holds 64-bit keys, and `emb_vector` their rows of 32-bit floats, in the same order. */
#include <inttypes.h>
#include <sys/stat.h>

#include "cli/columns.h"
#include "cli/files.h"

typedef struct pair {
    char keys[PATH_MAX], weights[PATH_MAX];
    column columns[COLUMN_KINDS];
} pair;

static int pair_in(const char *folder, pair *files)
{
    if (!folder)
        return psd_fail(PSD_EINVAL, "the hugectr format is a folder, so it needs a path");
    *files = (pair){
        .columns = {
            [COLUMN_KEYS] = {.path = files->keys}, [COLUMN_WEIGHTS] = {.path = files->weights}}};
    PSD_TRY(path_format(files->keys, "%s/key", folder));
    return path_format(files->weights, "%s/emb_vector", folder);
}

static int create(const file_options *options, const file_shape *shape, row_writer **writer)
{
    pair files;
    PSD_TRY(pair_in(options->path, &files));
    if (mkdir(options->path, 0777))
        return fail_file("create", options->path);
    return columns_create(files.columns, shape, NULL, 0, writer);
}

static int size_of(const char *path, uint64_t *bytes)
{
    struct stat status;
    if (stat(path, &status))
        return fail_file("open", path);
    *bytes = (uint64_t)status.st_size;
    return 0;
}

static int open_folder(const file_options *options, file_shape *shape, row_reader **reader)
{
    pair files;
    uint64_t key_bytes;
    uint64_t weight_bytes;
    PSD_TRY(pair_in(options->path, &files));
    PSD_TRY(size_of(files.keys, &key_bytes));
    PSD_TRY(size_of(files.weights, &weight_bytes));
    if (key_bytes % sizeof(uint64_t))
        return psd_fail(PSD_ECORRUPT, "%s is not a whole number of 8-byte keys", files.keys);
    shape->state = false;
    shape->deleted = 0;
    shape->rows = key_bytes / sizeof(uint64_t);
    if (!shape->width && !shape->rows)
        return psd_fail(PSD_EINVAL, "%s has no rows to take the width from; give --width",
                        options->path);
    if (!shape->width)
        shape->width =
            PSD_MAX(PSD_MIN(weight_bytes / shape->rows / sizeof(float), PSD_MAX_WIDTH), 1);
    if (weight_bytes != shape->rows * shape->width * sizeof(float))
        return psd_fail(PSD_EMISMATCH,
                        "%s has %" PRIu64 " bytes, which is not %" PRIu64 " rows of width %u",
                        files.weights, weight_bytes, shape->rows, shape->width);
    return columns_open(files.columns, shape, reader);
}

const file_format hugectr_format = {
    .name = "hugectr",
    .suffix = ".hugectr",
    .is_folder = true,
    .state = STATE_NEVER,
    .create = create,
    .open = open_folder,
};
