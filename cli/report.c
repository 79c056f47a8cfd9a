#include "cli/report.h"

#include <ctype.h>
#include <inttypes.h>
#include <stdarg.h>
#include <stdlib.h>
#include <time.h>
#include <unistd.h>

#include "cli/decimal.h"
#include "cli/files.h"
#include "core/portable.h"
#include "core/system.h"

enum { MAX_COLUMNS = 16, CELL_BYTES = PSD_ERROR_BYTES, NAME_COLUMNS = 26, REDRAW_MS = 200 };

#define CLEAR_LINE "\r\033[K"

json_t *json_key(uint64_t key)
{
    return json_sprintf("%" PRIu64, key);
}

json_t *json_hash(uint64_t hash)
{
    return json_sprintf("%016" PRIx64, hash);
}

json_t *json_float(float value)
{
    char text[DECIMAL_SLACK_BYTES];
    *decimal_put_float(text, value) = 0;
    return json_real(strtod(text, NULL));
}

int report_add(json_t *array, json_t *item)
{
    return json_array_append_new(array, item) ? psd_no_memory() : 0;
}

int report_set(json_t *object, const char *name, json_t *item)
{
    return json_object_set_new(object, name, item) ? psd_no_memory() : 0;
}

static const char *cell_of(const char *name, const json_t *value, char cell[CELL_BYTES])
{
    double number = json_number_value(value);
    time_t seconds = (time_t)json_integer_value(value);
    struct tm local;
    if (json_is_boolean(value))
        return json_is_true(value) ? "yes" : "no";
    if (json_string_length(value))
        (void)snprintf(cell, CELL_BYTES, "%s", json_string_value(value));
    else if (!json_is_number(value))
        return "-";
    else if (text_ends_with(name, "bytes"))
        (void)stpcpy(cell, psd_quantity_rounded(number, PSD_UNIT_BYTES).text);
    else if (text_ends_with(name, "_s"))
        (void)stpcpy(cell, psd_quantity_rounded(number * 1000, PSD_UNIT_MS).text);
    else if (text_ends_with(name, "time") && localtime_r(&seconds, &local))
        (void)strftime(cell, CELL_BYTES, "%F %T", &local);
    else
        (void)snprintf(cell, CELL_BYTES, json_is_integer(value) ? "%.0f" : "%.6g", number);
    for (char *at = cell; *at; at++)
        if (iscntrl((unsigned char)*at))
            *at = '?';
    return cell;
}

static const char *heading_of(const char *name, char cell[CELL_BYTES])
{
    size_t length = strlen(name);
    length -= text_ends_with(name, "_s") ? strlen("_s") : 0;
    length -= text_ends_with(name, "_bytes") ? strlen("_bytes") : 0;
    for (size_t i = 0; i < length; i++)
        cell[i] = (char)toupper((unsigned char)name[i]);
    cell[length] = 0;
    return cell;
}

/* Characters, not bytes. */
static int width_of(const char *text)
{
    int width = 0;
    for (; *text; text++)
        width += (*text & 0xc0) != 0x80;
    return width;
}

void report_print_table(const json_t *rows, const char *columns)
{
    struct {
        char name[32];
        int width;
        bool numeric;
    } column[MAX_COLUMNS] = {0};
    size_t count = 0;
    char cell[CELL_BYTES];
    for (int used; sscanf(columns, "%31s%n", column[count].name, &used) == 1; columns += used) {
        column[count].width = width_of(heading_of(column[count].name, cell));
        for (size_t i = 0; i < json_array_size(rows); i++) {
            json_t *value = json_object_get(json_array_get(rows, i), column[count].name);
            int width = width_of(cell_of(column[count].name, value, cell));
            column[count].width = PSD_MAX(column[count].width, width);
            column[count].numeric |= json_is_number(value);
        }
        count++;
    }
    for (size_t line = 0; line <= json_array_size(rows); line++) {
        int pending = 0;
        for (size_t i = 0; i < count; i++) {
            const char *name = column[i].name;
            const char *text =
                line ? cell_of(name, json_object_get(json_array_get(rows, line - 1), name), cell)
                     : heading_of(name, cell);
            int padding = column[i].width - width_of(text);
            printf("%*s%s", pending + (column[i].numeric ? padding : 0), "", text);
            pending = 2 + (column[i].numeric ? 0 : padding);
        }
        putchar('\n');
    }
}

static void print_fields(json_t *object, int indent)
{
    const char *name;
    json_t *value;
    json_object_foreach(object, name, value)
    {
        char cell[CELL_BYTES];
        if (json_is_object(value)) {
            printf("%*s%s\n", indent, "", name);
            print_fields(value, indent + 2);
            continue;
        }
        printf("%*s%-*s", indent, "", NAME_COLUMNS - indent, name);
        size_t i = 0;
        do
            printf(" %s",
                   cell_of(name, json_is_array(value) ? json_array_get(value, i) : value, cell));
        while (++i < json_array_size(value));
        putchar('\n');
    }
}

int report_json(int rc, json_t *value)
{
    if (rc >= 0 && !value)
        rc = psd_no_memory();
    if (rc >= 0) {
        (void)json_dumpf(value, stdout, JSON_REAL_PRECISION(15));
        putchar('\n');
    }
    json_decref(value);
    return rc;
}

int report_table(const request *r, int rc, json_t *rows, const char *columns)
{
    if (rc < 0 || !rows || r->values[OPT_JSON])
        return report_json(rc, rows);
    report_print_table(rows, columns);
    json_decref(rows);
    return rc;
}

int report_fields(const request *r, int rc, json_t *object)
{
    if (rc < 0 || !object || r->values[OPT_JSON])
        return report_json(rc, object);
    print_fields(object, 0);
    json_decref(object);
    return rc;
}

int report_done(const request *r, int rc, json_t *value, const char *format, ...)
{
    if (rc < 0 || r->values[OPT_JSON])
        return report_json(rc, value);
    va_list arguments;
    va_start(arguments, format);
    vprintf(format, arguments);
    va_end(arguments);
    putchar('\n');
    json_decref(value);
    return rc;
}

int confirm(const request *r, const char *format, ...)
{
    if (r->values[OPT_YES])
        return 0;
    char action[PSD_ERROR_BYTES];
    va_list arguments;
    va_start(arguments, format);
    (void)vsnprintf(action, sizeof action, format, arguments);
    va_end(arguments);
    if (!isatty(STDIN_FILENO))
        return psd_fail(PSD_EDENIED, "there is no terminal to ask on; give --yes to %s", action);
    fprintf(stderr, "About to %s. Go on? [y/N] ", action);
    char answer[16] = "";
    if (fgets(answer, sizeof answer, stdin) &&
        (!strcasecmp(answer, "y\n") || !strcasecmp(answer, "yes\n")))
        return 0;
    return psd_fail(PSD_EINTERRUPTED, "nothing was changed");
}

progress progress_start(const char *verb, const char *name)
{
    return (progress){isatty(STDERR_FILENO) ? verb : NULL, name, psd_now_ns(), 0};
}

void progress_show(progress *p, uint64_t rows, double share)
{
    uint64_t now = psd_now_ns();
    if (!p->verb || now - p->shown_ns < REDRAW_MS * PSD_NS_PER_MS)
        return;
    p->shown_ns = now;
    double ms = (double)(now - p->started_ns) / (double)PSD_NS_PER_MS;
    fprintf(stderr, CLEAR_LINE "%s %.30s: %s rows", p->verb, p->name,
            psd_quantity_rounded((double)rows, PSD_UNIT_COUNT).text);
    if (share > 0 && share <= 1)
        fprintf(stderr, ", %.0f%%, %s left", 100 * share,
                psd_quantity_rounded(ms / share - ms, PSD_UNIT_MS).text);
}

void progress_end(progress *p)
{
    if (p->shown_ns)
        fputs(CLEAR_LINE, stderr);
    p->shown_ns = 0;
}

int scan_rows(psd_table *table, const char *since, uint64_t rows, progress *shown,
              int (*visit)(void *, const psd_changes *), void *context)
{
    psd_scan *scan;
    PSD_TRY(since ? psd_admin_scan_since(table, since, &scan) : psd_scan_open(table, &scan));
    psd_changes batch;
    uint64_t done = 0;
    int rc;
    while ((rc = interruption_check()) == 0 && (rc = psd_admin_scan_next(scan, &batch)) == 0 &&
           batch.rows.count + batch.deleted_count && (rc = visit(context, &batch)) == 0) {
        done += batch.rows.count;
        progress_show(shown, done, rows ? (double)done / (double)rows : 0);
    }
    progress_end(shown);
    psd_scan_close(scan);
    return rc;
}
