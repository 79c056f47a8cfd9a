/* text_read.c: parses lines on all cores. Any run of blanks, commas, semicolons, bars, quotes and
 * brackets separates two numbers; every line's count of values is checked, so a lost cell shows. */
#include <glob.h>
#include <inttypes.h>
#include <math.h>
#include <stdatomic.h>
#include <stdlib.h>

#include "cli/decimal.h"
#include "cli/lines.h"
#include "cli/text.h"

enum {
    MAX_LINES = LINES_BUFFER_BYTES / 64,
    LINES_TO_SURVEY = 1000,
    GRAIN_VALUES = 8192,
    SHOWN_BYTES = 40
};

typedef struct text_reader {
    row_reader reader;
    const text_dialect *dialect;
    file_shape shape;
    file_options options;
    char mark;
    glob_t parts;
    size_t part;
    line_source source;

    size_t line_count, next_line; /* in `lines`, which holds neither blanks nor comments */
    size_t batch_rows;
    atomic_size_t first_odd; /* of a batch: the first line that is bad or a deletion */
    psd_changes arrays;      /* points into the next three, by turns */
    bool turn;
    uint64_t keys[2][MAX_LINES];
    uint32_t unseen[2][MAX_LINES];
    float floats[2][FORMAT_BATCH_BYTES / sizeof(float)];
    text_line lines[MAX_LINES];
} text_reader;

typedef struct line_values {
    uint64_t key;
    bool deleted;
    uint32_t count;
    float values[TEXT_MAX_VALUES];
} line_values;

static bool is_gap(char c)
{
    static const bool gaps[256] = {[' '] = 1, ['\t'] = 1, ['\r'] = 1, [','] = 1, [';'] = 1,
                                   ['|'] = 1, ['"'] = 1,  ['\''] = 1, ['['] = 1, [']'] = 1};
    return gaps[(unsigned char)c];
}

static const char *skip_gap(const char *at)
{
    while (is_gap(*at))
        at++;
    return at;
}

static const char *skip_word(const char *at)
{
    while (*at && !is_gap(*at))
        at++;
    return at;
}

static bool ends_word(const char *at, const text_line *line)
{
    return at && (is_gap(*at) || at == line->end);
}

static bool starts_with_comma(const text_line *line)
{
    return memchr(line->start, ',', (size_t)(skip_gap(line->start) - line->start));
}

static int fail_word(const char *word, const char *what)
{
    char shown[SHOWN_BYTES + 1] = {0};
    for (size_t i = 0; i < SHOWN_BYTES && word[i] && !is_gap(word[i]); i++)
        shown[i] = (char)(word[i] >= ' ' && word[i] <= '~' ? word[i] : '?');
    return psd_fail(PSD_EINVAL, "\"%s\" is not %s", shown, what);
}

static int fail_at(const text_reader *r, const text_line *line, int code)
{
    return psd_fail(code, "%s:%" PRIu64 ": %s", r->source.file.path, line->number,
                    psd_last_error());
}

static int parse_values(const text_reader *r, const text_line *line, const char *at,
                        line_values *out)
{
    at = skip_gap(at);
    out->count = 0;
    out->deleted = (*at | ' ') == 'd' && !strncasecmp(at, TEXT_DELETED, strlen(TEXT_DELETED)) &&
                   skip_gap(at + strlen(TEXT_DELETED)) == line->end;
    while (!out->deleted && at != line->end) {
        if (out->count == TEXT_MAX_VALUES)
            return psd_fail(PSD_EINVAL, "the line has more than %d values", TEXT_MAX_VALUES);
        float *value = &out->values[out->count++];
        const char *end = decimal_get_float(at, r->mark, value);
        if (!ends_word(end, line) || isinf(*value))
            return fail_word(at, "a finite 32-bit number");
        at = skip_gap(end);
    }
    return 0;
}

static int parse_line(const text_reader *r, const text_line *line, line_values *out)
{
    const char *start = skip_gap(line->start);
    const char *end = decimal_get_key(start, &out->key);
    if (!ends_word(end, line))
        return fail_word(start, "a key, which is a whole number of at most 64 bits");
    /* Otherwise the first value of a row whose key is missing would pass for one. */
    if (starts_with_comma(line))
        return psd_fail(PSD_EINVAL, "the first cell, which holds the key, is empty");
    return parse_values(r, line, end, out);
}

/* Positive for a deletion. */
static int parse_row(text_reader *r, size_t row)
{
    line_values parsed;
    PSD_TRY(parse_line(r, &r->lines[r->next_line + row], &parsed));
    r->keys[r->turn][row] = parsed.key;
    if (parsed.deleted)
        return 1;
    text_row place = text_row_in(&r->arrays, row, &r->shape, r->options.steps_per_day);
    return r->dialect->to_row(parsed.values, parsed.count, &place);
}

static void parse_rows(void *context, size_t begin, size_t end)
{
    text_reader *r = context;
    size_t odd = r->first_odd;
    for (size_t row = begin; row < PSD_MIN(end, odd); row++)
        if (parse_row(r, row))
            while (row < odd && !atomic_compare_exchange_weak(&r->first_odd, &odd, row))
                continue;
}

/* A spreadsheet's #N/A in place of a key is none. */
static bool is_comment(const char *start)
{
    return start[0] == '#' && (!start[1] || start[1] == '#' || is_gap(start[1]));
}

/* Leaves no lines only at the end of the last part. */
static int read_lines(text_reader *r)
{
    r->next_line = r->line_count = 0;
    while (!r->line_count) {
        size_t count;
        PSD_TRY(lines_next(&r->source, r->lines, MAX_LINES, &count));
        if (!count && r->part + 1 >= r->parts.gl_pathc)
            break;
        if (!count)
            PSD_TRY(lines_open(&r->source, r->parts.gl_pathv[++r->part]));
        for (size_t i = 0; i < count; i++) {
            const char *start = skip_gap(r->lines[i].start);
            if (start != r->lines[i].end && !is_comment(start))
                r->lines[r->line_count++] = r->lines[i];
        }
    }
    r->reader.done =
        ((double)r->part + lines_done(&r->source)) / (double)PSD_MAX(r->parts.gl_pathc, 1);
    return 0;
}

static void take_turn(text_reader *r)
{
    r->turn = !r->turn;
    r->arrays.rows.keys = r->keys[r->turn];
    r->arrays.rows.weights = r->floats[r->turn];
    if (shape_state_width(&r->shape))
        r->arrays.rows.state = r->floats[r->turn] + r->batch_rows * r->shape.width;
    if (r->options.steps_per_day)
        r->arrays.unseen = r->unseen[r->turn];
}

static int next_rows(row_reader *reader, psd_changes *batch)
{
    text_reader *r = (text_reader *)reader;
    take_turn(r);
    if (r->next_line == r->line_count)
        PSD_TRY(read_lines(r));
    size_t most = PSD_MIN(r->line_count - r->next_line, r->batch_rows);
    size_t count = 0;
    int rc = 1;
    while (count < most && (rc = parse_row(r, count)) > 0)
        count++;
    if (rc < 0)
        return fail_at(r, &r->lines[r->next_line + count], rc);
    *batch = (psd_changes){.deleted_count = count, .deleted = r->keys[r->turn]};
    if (most && !count) {
        r->first_odd = most;
        size_t grain = psd_div_up(GRAIN_VALUES, shape_floats(&r->shape));
        psd_pool_run(r->options.pool, most, grain, parse_rows, r);
        *batch = r->arrays;
        batch->rows.count = count = r->first_odd;
    }
    r->next_line += count;
    return 0;
}

/* ---- The start of a file ---- */

static bool starts_with_number(const text_line *line)
{
    float value;
    const char *start = skip_gap(line->start);
    const char *end = decimal_get_float(start, '.', &value);
    /* A header may be ",0,1,2", with nothing above the keys. */
    return ends_word(end, line) && !starts_with_comma(line);
}

/* Whether a line that starts with no number is a row with a bad key, rather than a title: it ends
 * in as many numbers as a row has, and they do not just count the columns. */
static bool resembles_row(const text_reader *r, const text_line *line, uint32_t count)
{
    uint32_t numbers = 0;
    bool counting = true;
    for (const char *at = skip_gap(line->start); *at; at = skip_gap(skip_word(at))) {
        float value;
        bool numeric = ends_word(decimal_get_float(at, r->mark, &value), line);
        counting = !numeric || (counting && value == (float)numbers);
        numbers = numeric ? numbers + 1 : 0;
    }
    return count && numbers >= count && !counting;
}

/* Whether a header has the keys in a column other than the first. */
static bool names_key_later(const text_line *header, const text_line *row)
{
    bool named = false;
    const char *name = skip_gap(header->start);
    const char *cell = skip_gap(row->start);
    if (!starts_with_comma(header))
        name = skip_gap(skip_word(name));
    for (cell = skip_gap(skip_word(cell)); *name && *cell; cell = skip_gap(skip_word(cell))) {
        named |= !strncasecmp(name, "key", 3) && skip_word(name) == name + 3;
        name = skip_gap(skip_word(name));
    }
    return named && !*name && !*cell;
}

/* Whether a comma on this line may be a decimal mark: something else separates other values, or
 * it stands alone, in a file without points whose keys are set off differently. */
static bool has_doubtful_comma(const text_line *line, bool points)
{
    uint32_t commas = 0;
    uint32_t others = 0;
    const char *gap = skip_word(skip_gap(line->start));
    bool comma_after_key = *gap == ',' && skip_gap(gap) == gap + 1;
    for (gap = skip_word(skip_gap(gap)); *skip_gap(gap); gap = skip_word(skip_gap(gap))) {
        bool bare = *gap == ',' && skip_gap(gap) == gap + 1;
        commas += bare;
        others += !bare;
    }
    return commas && (others || (commas == 1 && !comma_after_key && !points));
}

static int check_commas(const text_reader *r, const text_line *lines, size_t count)
{
    bool points = false;
    for (size_t i = 0; i < count; i++)
        points |= strchr(lines[i].start, '.') != NULL;
    for (size_t i = 0; i < count; i++)
        if (has_doubtful_comma(&lines[i], points))
            return fail_at(r, &lines[i],
                           psd_fail(PSD_EINVAL,
                                    "commas here may be decimal marks: if they are, give "
                                    "--decimal-comma; if not, separate the values by spaces"));
    return 0;
}

static int skip_titles(text_reader *r)
{
    size_t first = 0;
    while (first < r->line_count && !starts_with_number(&r->lines[first]))
        first++;
    const text_line *row = &r->lines[first < r->line_count ? first : 0];
    if (row > r->lines && names_key_later(row - 1, row))
        return fail_at(r, row - 1, psd_fail(PSD_EINVAL, "the keys must be the first column"));
    line_values parsed;
    int rc = r->line_count ? parse_line(r, row, &parsed) : 0;
    if (rc < 0)
        return fail_at(r, row, rc);
    for (const text_line *title = r->lines; title < row; title++)
        if (resembles_row(r, title, parsed.count))
            return fail_at(r, title, parse_line(r, title, &parsed));
    r->next_line = first;
    r->reader.titles = (uint32_t)first;
    return 0;
}

static int survey(text_reader *r)
{
    PSD_TRY(read_lines(r));
    PSD_TRY(skip_titles(r));
    const text_line *lines = r->lines + r->next_line;
    size_t count = PSD_MIN(r->line_count - r->next_line, LINES_TO_SURVEY);
    if (r->mark == '.')
        PSD_TRY(check_commas(r, lines, count));
    uint32_t first = 0;
    uint32_t most = 0;
    for (size_t i = 0; i < count; i++) {
        line_values parsed;
        int rc = parse_line(r, &lines[i], &parsed);
        if (rc == 0 && !parsed.count && !parsed.deleted)
            rc = psd_fail(PSD_EINVAL, "the key has no values");
        if (rc < 0)
            return fail_at(r, &lines[i], rc);
        first = first ? first : parsed.count;
        most = PSD_MAX(most, parsed.count);
    }
    int rc = r->dialect->settle(&r->shape, first, most);
    if (rc == 0 && r->shape.width > PSD_MAX_WIDTH)
        rc = psd_fail(PSD_EINVAL, "a row has at most %d weights", PSD_MAX_WIDTH);
    return rc < 0 ? psd_fail(rc, "%s: %s", r->source.file.path, psd_last_error()) : 0;
}

static int find_parts(text_reader *r, const char *folder)
{
    char pattern[2 * PATH_MAX + NAME_MAX];
    char *to = pattern;
    for (const char *at = folder; *at && at < folder + PATH_MAX; at++) {
        if (strchr("*?[\\", *at))
            *to++ = '\\';
        *to++ = *at;
    }
    (void)stpcpy(stpcpy(to, "/"), r->dialect->parts);
    if (glob(pattern, GLOB_ERR, NULL, &r->parts))
        return psd_fail(PSD_EINVAL, "%s holds no file named %s", folder, r->dialect->parts);
    return 0;
}

static void close_reader(row_reader *reader)
{
    text_reader *r = (text_reader *)reader;
    lines_close(&r->source);
    globfree(&r->parts);
    free(r);
}

static int start(text_reader *r, const char *path)
{
    if (path && r->dialect->parts && path_is_folder(path)) {
        PSD_TRY(find_parts(r, path));
        path = r->parts.gl_pathv[0];
    }
    PSD_TRY(lines_open(&r->source, path));
    PSD_TRY(survey(r));
    r->batch_rows = shape_batch_rows(&r->shape);
    return 0;
}

int text_open(const text_dialect *dialect, const file_options *options, file_shape *shape,
              row_reader **reader)
{
    text_reader *r = format_allocate(sizeof *r, offsetof(text_reader, keys));
    if (!r)
        return psd_no_memory();
    r->reader = (row_reader){.next = next_rows, .close = close_reader};
    r->dialect = dialect;
    r->shape = *shape;
    r->options = *options;
    r->mark = options->decimal_comma ? ',' : '.';
    int rc = start(r, options->path);
    if (rc < 0) {
        close_reader(&r->reader);
        return rc;
    }
    *shape = r->shape;
    *reader = &r->reader;
    return 0;
}
