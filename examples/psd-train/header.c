/* header.c: works out the separator, the header and the columns from a file's first records.
 *
 * The header is the first record with the label's name in it, so titles may stand above. Failing
 * that, the label is the first column, and the header is whatever stands above the first label. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "format.h"

#define SEPARATORS ",\t;|"
#define SAMPLE_RECORDS 100
#define MAX_COLUMNS (4 * MAX_FIELDS)
#define CRITEO_COUNTS 13
#define CRITEO_FIELDS 39

typedef struct sample {
    size_t count;
    span records[SAMPLE_RECORDS];
    uint64_t lines[SAMPLE_RECORDS];
    ARRAY(char) copy; /* of the record last split */
    ARRAY(span) cells;
} sample;

static void take_sample(sample *s, char *head, bool whole)
{
    for (uint64_t line = 1, breaks; *head && s->count < SAMPLE_RECORDS; line += breaks + 1) {
        char *end = record_end(head, SEPARATORS, &breaks);
        if ((*end || whole) && !record_is_blank(head, end, SEPARATORS)) {
            s->records[s->count] = (span){head, (size_t)(end - head)};
            s->lines[s->count++] = line;
        }
        head = record_next(end);
    }
}

/* Parsing changes the text, and a record may be tried several ways. */
static char *copy_record(sample *s, size_t index)
{
    span record = s->records[index];
    RESERVE(s->copy, record.length + 1);
    s->copy.items[record.length] = 0;
    return memcpy(s->copy.items, record.start, record.length);
}

static size_t split_with(sample *s, size_t index, char separator)
{
    failure unused;
    s->cells.count = 0;
    for (char *cursor = copy_record(s, index); cursor;) {
        span cell;
        if (next_cell(&cursor, separator, &cell, &unused) < 0)
            return s->cells.count = 0;
        APPEND(s->cells, cell);
    }
    return s->cells.count;
}

/* Splits a record by the separator that gives the most cells, and returns that. */
static char split(sample *s, size_t index)
{
    char best = SEPARATORS[0];
    size_t most = 0;
    for (const char *separator = SEPARATORS; *separator; separator++) {
        size_t cells = split_with(s, index, *separator);
        if (cells > most) {
            most = cells;
            best = *separator;
        }
    }
    split_with(s, index, best);
    return best;
}

/* The cell with this name, or -1. */
static ptrdiff_t find_name(const sample *s, uint64_t id)
{
    for (size_t i = 0; i < s->cells.count; i++) {
        if (name_id(s->cells.items[i]) == id)
            return (ptrdiff_t)i;
    }
    return -1;
}

static ptrdiff_t find_label(const layout *l, const sample *s)
{
    ptrdiff_t found = find_name(s, l->label_ids[0]);
    return found >= 0 ? found : find_name(s, l->label_ids[1]);
}

/* Returns the header's index and leaves it split, or returns -1. */
static ptrdiff_t find_header(layout *l, sample *s, size_t *label)
{
    for (size_t i = 0; i < s->count; i++) {
        l->separator[0] = split(s, i);
        if (s->cells.count < 2)
            continue;
        double number;
        ptrdiff_t found = find_label(l, s);
        if (found >= 0 && !read_number(s->cells.items[0], &number)) { /* a cell may say "click" */
            *label = (size_t)found;
            return (ptrdiff_t)i;
        }
        float value;
        if (read_label(s->cells.items[0], &value)) {
            *label = 0;
            bool above = i && !l->format->label && split_with(s, i - 1, l->separator[0]) >= 2;
            return above ? (ptrdiff_t)i - 1 : -1;
        }
    }
    return -1;
}

static column named_column(const layout *l, column_role role, span name)
{
    column c = {.role = role, .id = name_id(name), .name = excerpt_of(name)};
    if (role != COLUMN_LABEL && (!name.length || layout_ignores(l, c.id)))
        c.role = COLUMN_IGNORED;
    return c;
}

static int by_id(const void *a, const void *b)
{
    uint64_t x = (*(const column *const *)a)->id, y = (*(const column *const *)b)->id;
    return (x > y) - (x < y);
}

/* Numbers the fields by name, so that the order of the columns changes no sum. */
static int number_fields(layout *l, failure *why)
{
    column *sorted[MAX_FIELDS + 1];
    size_t count = 0;
    for (size_t i = 0; i < l->columns.count; i++) {
        if (l->columns.items[i].role == COLUMN_IGNORED)
            continue;
        if (count == MAX_FIELDS + 1)
            return fail(why, "there are more than %d columns besides the label", MAX_FIELDS);
        sorted[count++] = &l->columns.items[i];
    }
    qsort(sorted, count, sizeof *sorted, by_id);
    for (size_t i = 0; i < count; i++) {
        if (i && sorted[i]->id == sorted[i - 1]->id)
            return fail(why, "two columns are named \"%s\"", sorted[i]->name.text);
        if (sorted[i]->role != COLUMN_LABEL)
            sorted[i]->field = l->fields++;
    }
    return l->fields ? 0 : fail(why, "there is no column to train on besides the label");
}

static int csv_columns(layout *l, sample *s, size_t label, failure *why)
{
    while (s->cells.count > label + 1 && !s->cells.items[s->cells.count - 1].length)
        s->cells.count--;
    for (size_t i = 0; i < s->cells.count; i++) {
        column_role role = i == label ? COLUMN_LABEL : COLUMN_TEXT;
        APPEND(l->columns, named_column(l, role, s->cells.items[i]));
    }
    return number_fields(l, why);
}

static column criteo_column(const layout *l, uint32_t field)
{
    char name[16];
    bool count = field < CRITEO_COUNTS;
    snprintf(name, sizeof name, "%c%u", count ? 'I' : 'C',
             (count ? field : field - CRITEO_COUNTS) + 1);
    column c = named_column(l, count ? COLUMN_COUNT : COLUMN_HEX, (span){name, strlen(name)});
    c.field = field;
    return c;
}

static void criteo_blank_columns(layout *l, size_t count, size_t label)
{
    l->fields = CRITEO_FIELDS;
    for (l->columns.count = 0; l->columns.count < count;)
        APPEND(l->columns, (column){.role = COLUMN_IGNORED});
    l->columns.items[label] = (column){.role = COLUMN_LABEL, .name = {"label"}};
}

static void criteo_columns_after(layout *l, size_t label)
{
    criteo_blank_columns(l, label + 1, label);
    for (uint32_t field = 0; field < CRITEO_FIELDS; field++)
        APPEND(l->columns, criteo_column(l, field));
}

/* A header with the usual names may order them freely. With other names, the position decides. */
static int criteo_columns_by_header(layout *l, const sample *s, size_t label, failure *why)
{
    criteo_blank_columns(l, s->cells.count, label);
    uint32_t named = 0;
    column missing = {0};
    for (uint32_t field = 0; field < CRITEO_FIELDS; field++) {
        column c = criteo_column(l, field);
        ptrdiff_t found = find_name(s, c.id);
        if (found < 0 || (size_t)found == label) {
            missing = c;
        } else {
            l->columns.items[found] = c;
            named++;
        }
    }
    if (named == CRITEO_FIELDS)
        return 0;
    if (s->cells.count <= label + CRITEO_FIELDS)
        return fail(
            why, "the header has no column %s; Criteo's form is a label, I1 to I13 and C1 to C26",
            missing.name.text);
    criteo_columns_after(l, label);
    return 0;
}

/* Without a header, up to two id or index columns may precede the label. Takes the reading under
 * which most of the sample is valid. */
static void criteo_columns_by_trial(layout *l, sample *s)
{
    size_t longest = 0, best = 0, most = 0;
    for (size_t i = 0; i < s->count; i++)
        longest = s->records[i].length > s->records[longest].length ? i : longest;
    l->separator[0] = split(s, longest);

    draft *scratch = allocate(1, sizeof *scratch);
    for (size_t label = 0; label <= 2; label++) {
        size_t valid = 0;
        failure unused;
        criteo_columns_after(l, label);
        for (size_t i = 0; i < s->count; i++)
            valid += parse_record(l, copy_record(s, i), scratch, &unused) == 0;
        if (valid > most) {
            most = valid;
            best = label;
        }
    }
    draft_fini(scratch);
    free(scratch);
    criteo_columns_after(l, best);
}

static int check_ignored(const layout *l, failure *why)
{
    for (uint32_t n = 0; n < l->format->ignored_count; n++) {
        bool found = false;
        for (size_t i = 0; i < l->columns.count; i++)
            found |= l->columns.items[i].id == l->ignored_ids[n];
        if (!found)
            return fail(why, "there is no column \"%s\" to ignore", l->format->ignored[n]);
    }
    return 0;
}

/* Tells a first record with a bad label from a header. */
static bool holds_counts(const sample *s)
{
    double number;
    for (size_t i = 0; i < s->cells.count && i <= CRITEO_COUNTS; i++) {
        if (read_number(s->cells.items[i], &number))
            return true;
    }
    return false;
}

static int read_columns(layout *l, sample *s, uint64_t *line, failure *why)
{
    size_t label = 0;
    ptrdiff_t header = find_header(l, s, &label);
    const bool criteo = l->format->kind == FORMAT_CRITEO;
    *line = s->lines[header < 0 ? 0 : header];
    if (criteo && (header < 0 || (find_label(l, s) < 0 && holds_counts(s)))) {
        criteo_columns_by_trial(l, s);
    } else if (header < 0) {
        return fail(
            why,
            "there is no header with a column \"%s\"; name the label's column with --label, "
            "or give another --format",
            l->format->label ? l->format->label : "label");
    } else if (s->cells.count > MAX_COLUMNS) {
        return fail(why, "there are more than %d columns", MAX_COLUMNS);
    } else {
        l->header_line = *line;
        TRY(criteo ? criteo_columns_by_header(l, s, label, why) : csv_columns(l, s, label, why));
    }
    return check_ignored(l, why);
}

int header_read(layout *l, const char *path, char *head, bool whole, failure *why)
{
    sample s = {0};
    take_sample(&s, head, whole);
    if (!s.count)
        return fail(why, whole ? "%s is empty" : "%s has no whole line in its first MiB", path);
    uint64_t line;
    int rc = read_columns(l, &s, &line, why);
    free(s.copy.items);
    free(s.cells.items);
    return rc < 0 ? fail_at(why, path, line) : 0;
}
