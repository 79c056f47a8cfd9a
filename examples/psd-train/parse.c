/* parse.c: one record of each format. Saved models depend on the keys made here. */
#include <math.h>
#include <string.h>

#include "format.h"

const char *const format_names[] = {
    [FORMAT_CSV] = "csv", [FORMAT_CRITEO] = "criteo", [FORMAT_SLOTS] = "slots", NULL};

static int bad_label(const layout *l, span cell, const char *name, uint64_t id, failure *why)
{
    bool guessed = l->format->kind == FORMAT_CSV && !layout_is_label(l, id);
    return fail(why, "the label, in \"%s\", is \"%s\" and must be 0 or 1%s", name,
                excerpt_of(cell).text, guessed ? "; --label names another column" : "");
}

/* Counts up to 2 stand for themselves. Larger ones share buckets that widen as they grow. */
static bool read_count(span cell, uint64_t *token)
{
    double count;
    if (!read_number(cell, &count) || fabs(count) > 0x1p62 || count != (double)(int64_t)count)
        return false;
    double logarithm = count > 2 ? log(count) : 0;
    *token = (uint64_t)(count > 2 ? 3 + (int64_t)(logarithm * logarithm) : (int64_t)count);
    return true;
}

static bool read_hex(span cell, uint64_t *token)
{
    /* A table, since no branch predicts whether the next digit is a letter. Zero is "not hex". */
    static const uint8_t successors[256] = {
        ['0'] = 1,  ['1'] = 2,  ['2'] = 3,  ['3'] = 4,  ['4'] = 5,  ['5'] = 6,
        ['6'] = 7,  ['7'] = 8,  ['8'] = 9,  ['9'] = 10, ['a'] = 11, ['b'] = 12,
        ['c'] = 13, ['d'] = 14, ['e'] = 15, ['f'] = 16, ['A'] = 11, ['B'] = 12,
        ['C'] = 13, ['D'] = 14, ['E'] = 15, ['F'] = 16};
    uint64_t value = 0, all = 0;
    for (size_t i = 0; i < cell.length; i++) {
        uint64_t digit = successors[(unsigned char)cell.start[i]] - UINT64_C(1);
        value = value << 4 | digit;
        all |= digit;
    }
    *token = value;
    return all < 16 && cell.length <= 16;
}

static int add_cell(const column *c, span cell, draft *d, failure *why)
{
    uint64_t token = 0;
    if (c->role == COLUMN_COUNT && !read_count(cell, &token))
        return fail(why, "%s is \"%s\" and must be an integer", c->name.text,
                    excerpt_of(cell).text);
    if (c->role == COLUMN_HEX && !read_hex(cell, &token))
        return fail(why, "%s is \"%s\" and must be up to 16 hexadecimal digits", c->name.text,
                    excerpt_of(cell).text);
    draft_add_key(d, c->field,
                  c->role == COLUMN_TEXT ? text_hash(cell, c->id)
                                         : XXH3_64bits_withSeed(&token, sizeof token, c->id));
    return 0;
}

static int parse_cells(const layout *l, char *cursor, draft *d, failure *why)
{
    float label = -1;
    size_t cells = 0, used = 0;
    for (; cursor; cells++) {
        span cell;
        TRY(next_cell(&cursor, l->separator[0], &cell, why));
        if (cell.length)
            used = cells + 1;
        if (cells >= l->columns.count)
            continue;
        const column *c = &l->columns.items[cells];
        if (c->role == COLUMN_LABEL) {
            if (!read_label(cell, &label))
                return bad_label(l, cell, c->name.text, c->id, why);
        } else if (c->role != COLUMN_IGNORED && cell.length) {
            TRY(add_cell(c, cell, d, why));
        }
    }
    /* Copies of Criteo's logs often lack their trailing empty cells. */
    bool too_few = cells < l->columns.count && (l->format->kind == FORMAT_CSV || label < 0);
    if (too_few || used > l->columns.count)
        return fail(why, "the line has %zu cells, but the file has %zu columns",
                    too_few ? cells : used, l->columns.count);
    draft_end_example(d, label);
    return 0;
}

static int add_slot_key(span name, int32_t id, span value, draft *d, failure *why)
{
    uint64_t key;
    if (!read_unsigned(value, &key))
        return fail(why,
                    "the key of slot %s is \"%s\" and must be a whole number below 2^64; "
                    "--ignore leaves a slot out",
                    excerpt_of(name).text, excerpt_of(value).text);
    if (!key) /* padding */
        return 0;
    int field = draft_field(d, id);
    if (field < 0)
        return fail(why, "the batch has more than %d different slots", MAX_FIELDS);
    draft_add_key(d, (uint32_t)field, key);
    return 0;
}

static int parse_slots(const layout *l, const char *at, draft *d, failure *why)
{
    const bool by_name = l->format->label || l->format->ignored_count;
    float label = -1;
    for (;;) {
        while (is_padding(*at, 0))
            at++;
        if (!*at)
            break;
        span pair = {at, strcspn(at, " \t")};
        at += pair.length;
        const char *colon = memchr(pair.start, ':', pair.length);
        if (!colon || colon == pair.start)
            return fail(why, "\"%s\" is not of the form slot:key", excerpt_of(pair).text);
        span name = {pair.start, (size_t)(colon - pair.start)};
        span value = {colon + 1, (size_t)(at - colon - 1)};

        uint64_t number;
        bool numbered = read_unsigned(name, &number) && number < PSD_MAX_SLOT_ID;
        uint64_t id = numbered && !by_name ? 0 : name_id(name);
        if (layout_is_label(l, id)) {
            if (label >= 0)
                return fail(why, "the line has a second label, \"%s\"", excerpt_of(pair).text);
            if (!read_label(value, &label))
                return bad_label(l, value, excerpt_of(name).text, id, why);
        } else if (!layout_ignores(l, id)) {
            /* Names get ids in the upper half, away from the numbers that people choose. */
            const uint64_t half = PSD_MAX_SLOT_ID / 2;
            TRY(add_slot_key(name, (int32_t)(numbered ? number : half + id % half), value, d, why));
        }
    }
    if (label < 0)
        return fail(why, "the line has no label, such as %s:1",
                    l->format->label ? l->format->label : "click");
    draft_end_example(d, label);
    return 0;
}

int parse_record(const layout *l, char *record, draft *d, failure *why)
{
    return l->format->kind == FORMAT_SLOTS ? parse_slots(l, record, d, why)
                                           : parse_cells(l, record, d, why);
}
