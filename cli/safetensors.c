/* safetensors.c: a 64-bit length, that many bytes of JSON, then the tensors that it describes:
 *
 *   keys     I64 [rows]               the keys' bits; without it, a row's key is its number
 *   deleted  I64 [count]              increments only
 *   weights  F32 [rows, width]
 *   state    F32 [rows, state width]  if asked for
 *
 * The metadata entry "psd" holds the manifest. */
#include <inttypes.h>
#include <jansson.h>
#include <stdlib.h>

#include "cli/columns.h"
#include "cli/files.h"

#define MAX_HEADER_BYTES 100000000 /* the format's own limit */
#define HEADER_ALIGNMENT 64

static const char *const tensor_names[COLUMN_KINDS] = {"keys", "deleted", "weights", "state"};

static bool holds_keys(column_kind kind)
{
    return kind < COLUMN_WEIGHTS;
}

/* ---- Writing ---- */

static json_t *describe(const file_options *options, const file_shape *shape, column *columns)
{
    json_t *header = json_pack("{s:{s:s*}}", "__metadata__", "psd", options->metadata);
    const uint32_t widths[] = {1, 1, shape->width, shape_state_width(shape)};
    uint64_t offset = 0;
    for (column_kind kind = 0; header && kind < COLUMN_KINDS; kind++) {
        json_int_t rows = (json_int_t)(kind == COLUMN_DELETED ? shape->deleted : shape->rows);
        if (!widths[kind] || (kind == COLUMN_DELETED && !rows))
            continue;
        columns[kind] = (column){.path = options->path, .offset = offset};
        offset += (uint64_t)rows * widths[kind] * (holds_keys(kind) ? 8 : 4);
        json_t *tensor =
            json_pack("{s:s, s:o, s:[II]}", "dtype", holds_keys(kind) ? "I64" : "F32", "shape",
                      json_pack(holds_keys(kind) ? "[I]" : "[Ii]", rows, (int)widths[kind]),
                      "data_offsets", (json_int_t)columns[kind].offset, (json_int_t)offset);
        if (json_object_set_new(header, tensor_names[kind], tensor)) {
            json_decref(header);
            return NULL;
        }
    }
    return header;
}

static int create(const file_options *options, const file_shape *shape, row_writer **writer)
{
    if (!options->path)
        return psd_fail(PSD_EINVAL, "the safetensors format cannot be streamed; give --output");
    column columns[COLUMN_KINDS] = {0};
    json_t *header = describe(options, shape, columns);
    size_t text_bytes = json_dumpb(header, NULL, 0, JSON_COMPACT);
    size_t bytes = psd_round_up(sizeof(uint64_t) + text_bytes, HEADER_ALIGNMENT);
    uint64_t length = bytes - sizeof length;
    char *start = text_bytes ? malloc(bytes) : NULL;
    int rc = start ? 0 : psd_no_memory();
    if (start) {
        memset(start, ' ', bytes);
        memcpy(start, &length, sizeof length);
        (void)json_dumpb(header, start + sizeof length, text_bytes, JSON_COMPACT);
        for (size_t kind = 0; kind < COLUMN_KINDS; kind++)
            columns[kind].offset += bytes;
        rc = columns_create(columns, shape, start, bytes, writer);
    }
    free(start);
    json_decref(header);
    return rc;
}

/* ---- Reading ---- */

typedef struct header {
    const char *path;
    json_t *json;
    uint64_t data_start, data_bytes;
} header;

static int parse_header(const data_file *file, header *out)
{
    uint64_t length = UINT64_MAX;
    if (file->bytes >= sizeof length)
        PSD_TRY(file_read(file, &length, sizeof length, 0));
    if (!length || length > MAX_HEADER_BYTES || length > file->bytes - sizeof length)
        return psd_fail(PSD_ECORRUPT, "%s is not a safetensors file, or is cut short", file->path);
    out->data_start = sizeof length + length;
    out->data_bytes = file->bytes - out->data_start;
    char *text = malloc(length);
    int rc = text ? file_read(file, text, length, sizeof length) : psd_no_memory();
    json_error_t error;
    if (rc == 0)
        out->json = json_loadb(text, length, JSON_REJECT_DUPLICATES, &error);
    if (rc == 0 && !out->json)
        rc = psd_fail(PSD_ECORRUPT, "%s has a damaged header: %s", file->path, error.text);
    free(text);
    return rc;
}

static int read_header(const char *path, header *out)
{
    if (!path)
        return psd_fail(PSD_EINVAL, "the safetensors format cannot be streamed; give a file");
    *out = (header){.path = path};
    data_file file;
    PSD_TRY(file_open(path, &file));
    int rc = parse_header(&file, out);
    (void)file_close(&file, false);
    return rc;
}

int safetensors_metadata(const char *path, char **metadata)
{
    header h;
    PSD_TRY(read_header(path, &h));
    const char *text =
        json_string_value(json_object_get(json_object_get(h.json, "__metadata__"), "psd"));
    *metadata = text ? strdup(text) : NULL;
    int rc = text && !*metadata ? psd_no_memory() : 0;
    json_decref(h.json);
    return rc;
}

typedef struct tensor {
    uint64_t rows, width;
} tensor;

#define fail_tensor(code, h, name, format, ...)                                                    \
    psd_fail(code, "%s: tensor \"%.80s\" " format, (h)->path, name, ##__VA_ARGS__)

/* Leaves the column absent if the file has no such tensor. */
static int find_tensor(const header *h, const char *name, bool keys, column *where, tensor *size)
{
    json_t *entry = json_object_get(h->json, name);
    *size = (tensor){0};
    if (!entry)
        return 0;
    const char *dtype;
    json_t *dimensions;
    json_int_t begin;
    json_int_t end;
    if (json_unpack(entry, "{s:s, s:o, s:[II!]}", "dtype", &dtype, "shape", &dimensions,
                    "data_offsets", &begin, &end))
        return fail_tensor(PSD_ECORRUPT, h, name, "has a damaged description");
    const element_type *type = element_type_named(dtype);
    if (!type || type->is_key != keys)
        return fail_tensor(PSD_EINVAL, h, name, "is %.20s, not %s", dtype,
                           keys ? "I64, U64, I32 or U32" : "F32, F16, BF16 or F64");
    json_int_t rows;
    json_int_t width = 1;
    if (json_unpack(dimensions, json_array_size(dimensions) == 1 ? "[I!]" : "[II!]", &rows,
                    &width) ||
        rows < 0 || width < 1 || width > (keys ? 1 : 2 * PSD_MAX_WIDTH))
        return fail_tensor(PSD_EINVAL, h, name, "does not have the shape %s",
                           keys ? "[rows]" : "[rows, width]");
    json_int_t bytes;
    if (begin < 0 || end < begin || __builtin_mul_overflow(rows, width * type->bytes, &bytes) ||
        bytes != end - begin)
        return fail_tensor(PSD_ECORRUPT, h, name, "has offsets that do not fit its shape");
    if ((uint64_t)end > h->data_bytes)
        return fail_tensor(PSD_ECORRUPT, h, name, "is cut short");
    *where = (column){h->path, h->data_start + (uint64_t)begin, type};
    *size = (tensor){(uint64_t)rows, (uint64_t)width};
    return 0;
}

/* The one asked for; or "weights"; or the only tensor that is not the keys. */
static int name_weights(const header *h, const char *asked, const char **name)
{
    *name = asked ? asked : tensor_names[COLUMN_WEIGHTS];
    if (json_object_get(h->json, *name))
        return 0;
    psd_error_format("%s: say with --tensor which tensor has the weights; it holds", h->path);
    size_t count = 0;
    const char *key;
    json_t *entry;
    json_object_foreach(h->json, key, entry)
    {
        if (!strcmp(key, "__metadata__") || !strcmp(key, tensor_names[COLUMN_KEYS]))
            continue;
        psd_error_format("%s%s \"%.80s\"", psd_last_error(), count++ ? "," : "", key);
        *name = key;
    }
    if (!count)
        return psd_fail(PSD_EINVAL, "%s holds no weights", h->path);
    return count == 1 && !asked ? 0 : PSD_EINVAL;
}

/* Numbering the rows would be wrong if their keys were here under another name. */
static int check_no_other_keys(const header *h, uint64_t rows)
{
    const char *name;
    json_t *entry;
    json_object_foreach(h->json, name, entry)
    {
        column where = {0};
        tensor size;
        if (find_tensor(h, name, true, &where, &size) == 0 && size.rows == rows)
            return fail_tensor(PSD_EINVAL, h, name, "may be the keys; if so, name it \"keys\"");
    }
    return 0;
}

static int find_columns(const header *h, const char *asked, file_shape *shape, column *columns)
{
    const char *weights;
    PSD_TRY(name_weights(h, asked, &weights));
    tensor sizes[COLUMN_KINDS];
    for (column_kind kind = 0; kind < COLUMN_KINDS; kind++)
        PSD_TRY(find_tensor(h, kind == COLUMN_WEIGHTS ? weights : tensor_names[kind],
                            holds_keys(kind), &columns[kind], &sizes[kind]));
    uint64_t width = sizes[COLUMN_WEIGHTS].width;
    if (width > PSD_MAX_WIDTH || (shape->width && width != shape->width))
        return fail_tensor(PSD_EMISMATCH, h, weights, "has width %" PRIu64 ", not %s%u", width,
                           shape->width ? "" : "at most ",
                           shape->width ? shape->width : PSD_MAX_WIDTH);
    shape->width = (uint32_t)width;
    shape->rows = sizes[COLUMN_WEIGHTS].rows;
    shape->deleted = sizes[COLUMN_DELETED].rows;
    shape->state = columns[COLUMN_STATE].path;
    if (sizes[COLUMN_STATE].width != shape_state_width(shape))
        return fail_tensor(PSD_EMISMATCH, h, tensor_names[COLUMN_STATE],
                           "has width %" PRIu64 ", and the table's optimizer keeps %u",
                           sizes[COLUMN_STATE].width, shape_layout(shape).state_width);
    for (column_kind kind = 0; kind < COLUMN_KINDS; kind++)
        if (kind != COLUMN_DELETED && columns[kind].path && sizes[kind].rows != shape->rows)
            return fail_tensor(PSD_EMISMATCH, h, tensor_names[kind],
                               "has %" PRIu64 " rows, and the weights have %" PRIu64,
                               sizes[kind].rows, shape->rows);
    return columns[COLUMN_KEYS].path ? 0 : check_no_other_keys(h, shape->rows);
}

static int open_file(const file_options *options, file_shape *shape, row_reader **reader)
{
    header h;
    PSD_TRY(read_header(options->path, &h));
    column columns[COLUMN_KINDS] = {0};
    int rc = find_columns(&h, options->tensor, shape, columns);
    json_decref(h.json);
    return rc < 0 ? rc : columns_open(columns, shape, reader);
}

const file_format safetensors_format = {
    .name = "safetensors",
    .suffix = ".safetensors",
    .holds_deletions = true,
    .counts_first = true,
    .state = STATE_OPTIONAL,
    .create = create,
    .open = open_file,
};
