#include "source.h"

#include <stdlib.h>
#include <string.h>

void records_fini(records *r)
{
    free(r->text.items);
    free(r->lines.items);
    draft_fini(&r->draft);
}

int source_init(source *s, const char *path, const format *f, selection chosen, failure *why)
{
    *s = (source){.path = path, .layout.format = f, .selection = chosen};
    s->layout.label_ids[0] = name_id_of(f->label ? f->label : "label");
    s->layout.label_ids[1] = name_id_of(f->label ? f->label : "click");
    for (uint32_t i = 0; i < f->ignored_count; i++)
        s->layout.ignored_ids[i] = name_id_of(f->ignored[i]);
    TRY(reader_open(path, &s->reader, why));
    if (f->kind == FORMAT_SLOTS)
        return 0;
    bool whole;
    char *head = reader_head(s->reader, &whole);
    int rc = header_read(&s->layout, path, head, whole, why);
    free(head);
    return rc;
}

void source_fini(source *s)
{
    reader_close(s->reader);
    free(s->layout.columns.items);
}

int source_check_columns(const source *train, const source *test, failure *why)
{
    for (size_t i = 0; i < train->layout.columns.count; i++) {
        const column *wanted = &train->layout.columns.items[i];
        bool found = wanted->role != COLUMN_TEXT;
        for (size_t j = 0; !found && j < test->layout.columns.count; j++)
            found = test->layout.columns.items[j].id == wanted->id;
        if (!found)
            return fail(why, "%s has no column \"%s\", which %s has", test->path, wanted->name.text,
                        train->path);
    }
    return 0;
}

int source_restart(source *s, failure *why)
{
    bool begun = s->begun;
    s->begun = false;
    s->records = s->checksum = 0;
    return begun ? reader_rewind(s->reader, why) : 0;
}

static bool selected(selection chosen, uint64_t number)
{
    return !chosen.period || (number % chosen.period == 0) == chosen.only;
}

int source_read(source *s, uint32_t count, records *out, failure *why)
{
    s->begun = true;
    out->text.count = out->lines.count = 0;
    while (out->lines.count < count) {
        span record;
        uint64_t line;
        TRY(reader_next(s->reader, s->layout.separator, &record, &line, why));
        if (!record.length)
            break;
        if (line <= s->layout.header_line || !selected(s->selection, ++s->records))
            continue;
        size_t end = out->text.count + record.length;
        if (end >= MAX_BATCH_TEXT_BYTES) {
            fail(why, "the batch exceeds %d MiB of text; use a smaller --batch",
                 MAX_BATCH_TEXT_BYTES >> 20);
            return fail_at(why, s->path, line);
        }
        RESERVE(out->text, end + 1);
        memcpy(out->text.items + out->text.count, record.start, record.length);
        out->text.items[end] = 0;
        out->text.count = end + 1;
        APPEND(out->lines, line);
    }
    if (out->text.count)
        s->checksum = XXH3_64bits_withSeed(out->text.items, out->text.count, s->checksum);
    out->checksum = s->checksum;
    return 0;
}

int source_parse(const source *s, records *in, batch *out, failure *why)
{
    draft_clear(&in->draft);
    for (uint32_t field = 0; field < s->layout.fields; field++)
        draft_field(&in->draft, (int32_t)field + 1);
    char *record = in->text.items;
    for (size_t i = 0; i < in->lines.count; i++) {
        char *next = record + strlen(record) + 1;
        if (parse_record(&s->layout, record, &in->draft, why) < 0)
            return fail_at(why, s->path, in->lines.items[i]);
        record = next;
    }
    out->checksum = in->checksum;
    return draft_pack(&in->draft, out, why);
}
