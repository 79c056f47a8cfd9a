#include "cli/columns.h"

#include <math.h>
#include <stdlib.h>

#include "cli/decimal.h"
#include "cli/files.h"

static void from_i32(const void *from, size_t count, void *to)
{
    for (size_t i = 0; i < count; i++)
        ((int64_t *)to)[i] = ((const int32_t *)from)[i];
}

static void from_u32(const void *from, size_t count, void *to)
{
    for (size_t i = 0; i < count; i++)
        ((uint64_t *)to)[i] = ((const uint32_t *)from)[i];
}

static void from_f64(const void *from, size_t count, void *to)
{
    for (size_t i = 0; i < count; i++)
        ((float *)to)[i] = (float)((const double *)from)[i];
}

static void from_bf16(const void *from, size_t count, void *to)
{
    for (size_t i = 0; i < count; i++)
        ((float *)to)[i] = float_of_bits((uint32_t)((const uint16_t *)from)[i] << 16);
}

static void from_f16(const void *from, size_t count, void *to)
{
    for (size_t i = 0; i < count; i++) {
        uint32_t half = ((const uint16_t *)from)[i];
        float value = float_of_bits((half & 0x8000) << 16 | (half & 0x7fff) << 13);
        ((float *)to)[i] = (half & 0x7c00) == 0x7c00 ? NAN : value * 0x1p112F; /* rebiased */
    }
}

const element_type *element_type_named(const char *name)
{
    static const element_type types[] = {
        {"I64", 8, true, NULL},      {"U64", 8, true, NULL},        {"I32", 4, true, from_i32},
        {"U32", 4, true, from_u32},  {"F32", 4, false, NULL},       {"F64", 8, false, from_f64},
        {"F16", 2, false, from_f16}, {"BF16", 2, false, from_bf16},
    };
    for (size_t i = 0; i < PSD_COUNT_OF(types); i++)
        if (!strcmp(name, types[i].name))
            return &types[i];
    return NULL;
}

typedef struct column_set {
    union {
        row_reader reader;
        row_writer writer;
    };
    file_shape shape;
    column columns[COLUMN_KINDS]; /* their offsets move on */
    data_file files[COLUMN_KINDS];
    uint64_t rows, deleted; /* read so far */
    bool turn;
    uint64_t keys[2][FORMAT_BATCH_BYTES / sizeof(uint64_t)];
    float floats[2][FORMAT_BATCH_BYTES / sizeof(float)];
    uint64_t raw[FORMAT_BATCH_BYTES / sizeof(float)]; /* before conversion */
} column_set;

static int close_set(column_set *set, bool keep)
{
    int rc = 0;
    for (size_t kind = 0; kind < COLUMN_KINDS; kind++) {
        int closed = file_close(&set->files[kind], keep && rc == 0);
        rc = rc < 0 ? rc : closed;
    }
    free(set);
    return rc;
}

static int open_set(const column columns[COLUMN_KINDS], const file_shape *shape, bool writing,
                    column_set **out)
{
    column_set *set = format_allocate(sizeof *set, offsetof(column_set, keys));
    if (!set)
        return psd_no_memory();
    set->shape = *shape;
    for (size_t kind = 0; kind < COLUMN_KINDS; kind++) {
        set->columns[kind] = columns[kind];
        if (!columns[kind].path)
            continue;
        int rc = writing ? file_create(columns[kind].path, columns[kind].offset, &set->files[kind])
                         : file_open(columns[kind].path, &set->files[kind]);
        if (rc < 0) {
            (void)close_set(set, false);
            return rc;
        }
    }
    *out = set;
    return 0;
}

/* ---- Writing ---- */

static int append(column_set *set, column_kind kind, const void *data, size_t bytes)
{
    return bytes ? file_write(&set->files[kind], data, bytes) : 0;
}

static int write_rows(row_writer *writer, const psd_changes *batch)
{
    column_set *set = (column_set *)writer;
    const psd_rows *rows = &batch->rows;
    PSD_TRY(append(set, COLUMN_DELETED, batch->deleted, batch->deleted_count * sizeof(uint64_t)));
    PSD_TRY(append(set, COLUMN_KEYS, rows->keys, rows->count * sizeof(uint64_t)));
    PSD_TRY(
        append(set, COLUMN_WEIGHTS, rows->weights, rows->count * set->shape.width * sizeof(float)));
    return append(set, COLUMN_STATE, rows->state,
                  rows->count * shape_state_width(&set->shape) * sizeof(float));
}

static int close_writer(row_writer *writer, bool keep)
{
    return close_set((column_set *)writer, keep);
}

int columns_create(const column columns[COLUMN_KINDS], const file_shape *shape, const void *header,
                   size_t header_bytes, row_writer **writer)
{
    column_set *set;
    column from_header[COLUMN_KINDS];
    memcpy(from_header, columns, sizeof from_header);
    from_header[COLUMN_KEYS].offset = 0;
    PSD_TRY(open_set(from_header, shape, true, &set));
    int rc = file_write(&set->files[COLUMN_KEYS], header, header_bytes);
    if (rc < 0) {
        (void)close_set(set, false);
        return rc;
    }
    set->writer = (row_writer){write_rows, close_writer};
    *writer = &set->writer;
    return 0;
}

/* ---- Reading ---- */

static int take(column_set *set, column_kind kind, void *to, size_t count, size_t native_bytes)
{
    column *from = &set->columns[kind];
    bool converted = from->type && from->type->convert;
    size_t bytes = count * (converted ? from->type->bytes : native_bytes);
    PSD_TRY(file_read(&set->files[kind], converted ? set->raw : to, bytes, from->offset));
    from->offset += bytes;
    if (bytes)
        file_forget(&set->files[kind], from->offset);
    if (converted)
        from->type->convert(set->raw, count, to);
    return 0;
}

static int next_rows(row_reader *reader, psd_changes *batch)
{
    column_set *set = (column_set *)reader;
    const file_shape *shape = &set->shape;
    size_t most = shape_batch_rows(shape);
    set->turn = !set->turn;
    uint64_t *keys = set->keys[set->turn];
    float *floats = set->floats[set->turn];
    if (set->deleted < shape->deleted) {
        *batch = (psd_changes){.deleted_count = PSD_MIN(shape->deleted - set->deleted, most),
                               .deleted = keys};
        set->deleted += batch->deleted_count;
        return take(set, COLUMN_DELETED, keys, batch->deleted_count, sizeof(uint64_t));
    }
    size_t count = PSD_MIN(shape->rows - set->rows, most);
    float *state = floats + count * shape->width;
    *batch = (psd_changes){.rows = {count, keys, floats, shape->state ? state : NULL}};
    if (set->files[COLUMN_KEYS].is_open)
        PSD_TRY(take(set, COLUMN_KEYS, keys, count, sizeof(uint64_t)));
    else
        for (size_t i = 0; i < count; i++)
            keys[i] = set->rows + i;
    set->rows += count;
    reader->done = (double)set->rows / (double)PSD_MAX(shape->rows, 1);
    PSD_TRY(take(set, COLUMN_WEIGHTS, floats, count * shape->width, sizeof(float)));
    return take(set, COLUMN_STATE, state, count * shape_state_width(shape), sizeof(float));
}

static void close_reader(row_reader *reader)
{
    (void)close_set((column_set *)reader, false);
}

int columns_open(const column columns[COLUMN_KINDS], const file_shape *shape, row_reader **reader)
{
    column_set *set;
    PSD_TRY(open_set(columns, shape, false, &set));
    set->reader = (row_reader){.next = next_rows, .close = close_reader};
    *reader = &set->reader;
    return 0;
}
