/* text_write.c: formats rows on all cores, and writes them in order. */
#include <stdlib.h>

#include "cli/decimal.h"
#include "cli/files.h"
#include "cli/text.h"

enum { PIECES = 32, PIECE_BYTES = 256 << 10 };
enum { LINE_BYTES = DECIMAL_KEY_BYTES + 40 }; /* without its values */

typedef struct text_writer {
    row_writer writer;
    const text_dialect *dialect;
    file_shape shape;
    file_options options;
    data_file file;
    const psd_changes *batch; /* its lines are the deletions, then the rows */
    size_t first_line, piece_lines;
    struct {
        size_t bytes;
        char text[PIECE_BYTES + DECIMAL_SLACK_BYTES];
    } pieces[PIECES];
} text_writer;

/* `count` is not zero. */
static char *put_floats(char *to, const float *values, uint32_t count, char between)
{
    for (uint32_t i = 0; i < count; i++) {
        to = decimal_put_float(to, values[i]);
        *to++ = between;
    }
    return to - 1;
}

/* `row` is NULL for a deletion. */
static char *put_plain(const text_writer *w, uint64_t key, const text_row *row, char *to)
{
    to = decimal_put_key(to, key);
    *to++ = w->dialect->after_key;
    float values[TEXT_MAX_VALUES];
    return row ? put_floats(to, values, w->dialect->to_values(row, values), ' ')
               : stpcpy(to, TEXT_DELETED);
}

static char *put_json(const text_writer *w, uint64_t key, const text_row *row, char *to)
{
    to = decimal_put_key(stpcpy(to, "{\"key\":\""), key);
    if (!row)
        return stpcpy(to, "\",\"" TEXT_DELETED "\":true}");
    to = put_floats(stpcpy(to, "\",\"weights\":["), row->weights, w->shape.width, ',');
    if (row->state)
        to = put_floats(stpcpy(to, "],\"state\":["), row->state, shape_state_width(&w->shape), ',');
    return stpcpy(to, "]}");
}

static void format_piece(void *context, size_t begin, size_t end)
{
    text_writer *w = context;
    const psd_changes *batch = w->batch;
    size_t piece = begin / w->piece_lines;
    char *to = w->pieces[piece].text;
    for (size_t line = w->first_line + begin; line < w->first_line + end; line++) {
        bool deleted = line < batch->deleted_count;
        size_t at = deleted ? line : line - batch->deleted_count;
        text_row row;
        if (!deleted)
            row = text_row_in(batch, at, &w->shape, w->options.steps_per_day);
        to = (w->options.json ? put_json : put_plain)(
            w, (deleted ? batch->deleted : batch->rows.keys)[at], deleted ? NULL : &row, to);
        *to++ = '\n';
    }
    w->pieces[piece].bytes = (size_t)(to - w->pieces[piece].text);
}

static int write_rows(row_writer *writer, const psd_changes *batch)
{
    text_writer *w = (text_writer *)writer;
    size_t lines = batch->deleted_count + batch->rows.count;
    w->batch = batch;
    for (w->first_line = 0; w->first_line < lines; w->first_line += PIECES * w->piece_lines) {
        size_t count = PSD_MIN(lines - w->first_line, PIECES * w->piece_lines);
        psd_pool_run(w->options.pool, count, w->piece_lines, format_piece, w);
        for (size_t i = 0; i < psd_div_up(count, w->piece_lines); i++)
            PSD_TRY(file_write(&w->file, w->pieces[i].text, w->pieces[i].bytes));
    }
    return 0;
}

static int close_writer(row_writer *writer, bool keep)
{
    int rc = file_close(&((text_writer *)writer)->file, keep);
    free(writer);
    return rc;
}

int text_create(const text_dialect *dialect, const file_options *options, const file_shape *shape,
                row_writer **writer)
{
    text_writer *w = format_allocate(sizeof *w, offsetof(text_writer, pieces));
    if (!w)
        return psd_no_memory();
    w->writer = (row_writer){write_rows, close_writer};
    w->dialect = dialect;
    w->shape = *shape;
    w->options = *options;
    w->piece_lines = PIECE_BYTES / (LINE_BYTES + shape_floats(shape) * (DECIMAL_FLOAT_BYTES + 1));
    int rc = file_create(options->path, 0, &w->file);
    if (rc < 0)
        free(w);
    else
        *writer = &w->writer;
    return rc;
}
