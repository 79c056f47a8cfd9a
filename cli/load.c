/* load.c: psctl load. All of it happens in one editor, which commits only at the very end. */
#include <inttypes.h>
#include <unistd.h>

#include "cli/files.h"
#include "cli/manifest.h"
#include "cli/spec.h"
#include "core/spec.h"
#include "core/system.h"

typedef struct load {
    const file_format *format;
    file_options options;
    const char *table; /* NULL: all that the manifest lists */
    json_t *manifest, *results;
} load;

/* One table's part of a load. */
typedef struct filling {
    const char *name;
    const manifest_entry *entry; /* NULL without a manifest */
    psd_table *table;
    psd_table_spec spec;
    file_shape shape;
    uint64_t rows, deleted;
    psd_task sender; /* has `batch`, while the next is read */
    psd_changes batch;
} filling;

static int send_batch(void *context)
{
    const filling *f = context;
    const psd_changes *batch = &f->batch;
    return batch->deleted_count ? psd_admin_delete(f->table, batch->deleted, batch->deleted_count)
                                : psd_admin_load(f->table, &batch->rows, batch->unseen);
}

static int copy_batches(filling *f, row_reader *reader, progress *shown)
{
    for (;;) {
        psd_changes batch;
        int rc = reader->next(reader, &batch);
        PSD_TRY(psd_task_join(&f->sender));
        PSD_TRY(rc);
        PSD_TRY(interruption_check());
        if (!batch.deleted_count && !batch.rows.count)
            return 0;
        f->batch = batch;
        psd_task_start(&f->sender, "psctl-send", send_batch, f);
        f->rows += batch.rows.count;
        f->deleted += batch.deleted_count;
        progress_show(shown, f->rows, reader->done);
    }
}

/* Opens the table if it exists, and works out what the file should hold. */
static int find_table(const request *r, const load *l, psd_client *editor, filling *f)
{
    const manifest_entry *entry = f->entry;
    if (r->values[OPT_REPLACE]) {
        if (entry && entry->increment)
            return psd_fail(PSD_EINVAL, "the dump is an increment, so it cannot replace a table");
        int rc = drop_table(r, editor, f->name);
        PSD_TRY(rc == PSD_ENOTFOUND ? 0 : rc);
    }
    f->spec = entry ? entry->spec
                    : spec_default(l->format == &paddle_format ? PSD_CTR : PSD_ROWWISE_ADAGRAD);
    int rc = psd_table_open(editor, f->name, NULL, &f->table);
    if (rc == 0)
        rc = psd_table_describe(f->table, &f->spec);
    PSD_TRY(rc == PSD_ENOTFOUND ? 0 : rc);
    PSD_TRY(spec_from_options(r, &f->spec));
    if (f->table && r->given & TAKES_SPEC)
        PSD_TRY(psd_table_open(editor, f->name, &f->spec, &f->table));
    f->shape = (file_shape){f->spec.optimizer.kind, f->spec.width,
                            .state = entry ? entry->state : r->values[OPT_STATE] != NULL};
    if (entry && entry->spec.width != f->spec.width)
        return psd_fail(PSD_EMISMATCH, "the dump has width %u, and table \"%s\" has %u",
                        entry->spec.width, f->name, f->spec.width);
    if (entry && entry->state && entry->spec.optimizer.kind != f->spec.optimizer.kind)
        return psd_fail(PSD_EMISMATCH, "the dump holds state of %s, and table \"%s\" uses %s",
                        psd_optimizer_name(entry->spec.optimizer.kind), f->name,
                        psd_optimizer_name(f->spec.optimizer.kind));
    if (!entry && !f->table && f->shape.state && l->format == &text_format &&
        !r->values[OPT_OPTIMIZER])
        return psd_fail(PSD_EINVAL, "to tell weights from state in a new table, give --optimizer");
    return 0;
}

static int apply_manifest(const request *r, const filling *f)
{
    const manifest_entry *entry = f->entry;
    if (f->rows != entry->rows || f->deleted != entry->deleted)
        return psd_fail(PSD_ECORRUPT,
                        "the dump of \"%s\" has %" PRIu64 " rows and %" PRIu64
                        " deletions, and its "
                        "manifest says %" PRIu64 " and %" PRIu64 "; if it was edited on purpose, "
                        "remove the manifest",
                        entry->name, f->rows, f->deleted, entry->rows, entry->deleted);
    if (entry->state)
        PSD_TRY(psd_table_set_pushes(f->table, entry->pushes));
    PSD_TRY(set_slot_constants(f->table, entry->slot_constants));
    if (!entry->digest || r->values[OPT_NO_DIGEST])
        return 0;
    uint64_t digest;
    uint64_t rows;
    char text[17];
    PSD_TRY(psd_digest(f->table, &digest, &rows));
    (void)snprintf(text, sizeof text, "%016" PRIx64, digest);
    if (strcmp(text, entry->digest))
        return psd_fail(
            PSD_EMISMATCH,
            "the increment would leave \"%s\" unlike its source: first load a full dump "
            "made with --state, and then each increment in order",
            f->name);
    return 0;
}

static int load_table(const request *r, const load *l, psd_client *editor, filling *f)
{
    char path[PATH_MAX];
    file_options options = l->options;
    if (f->entry && f->entry->file) {
        PSD_TRY(path_format(path, "%s/%s", options.path, f->entry->file));
        options.path = path;
    }
    PSD_TRY(find_table(r, l, editor, f));
    row_reader *reader;
    PSD_TRY(l->format->open(&options, &f->shape, &reader));
    uint32_t titles = reader->titles;
    bool created = !f->table;
    f->spec.width = f->shape.width;
    int rc = created ? psd_table_create(editor, f->name, &f->spec, &f->table) : 0;
    if (rc == 0 && r->values[OPT_STATE] &&
        shape_state_width(&f->shape) != psd_state_width(&f->spec))
        rc = psd_fail(PSD_EINVAL, "--state was given, but the dump holds none");
    progress shown = progress_start("loading", f->name);
    if (rc == 0)
        rc = copy_batches(f, reader, &shown);
    progress_end(&shown);
    reader->close(reader);
    PSD_TRY(rc);
    if (f->entry)
        PSD_TRY(apply_manifest(r, f));
    if (titles)
        fprintf(stderr, "psctl: passed over %u line%s above the first row\n", titles,
                titles > 1 ? "s" : "");
    return report_add(l->results,
                      json_pack("{s:s, s:b, s:i, s:s, s:I, s:I}", "name", f->name, "created",
                                created, "width", f->spec.width, "optimizer",
                                psd_optimizer_name(f->spec.optimizer.kind), "rows",
                                (json_int_t)f->rows, "deleted", (json_int_t)f->deleted));
}

static int load_tables(const request *r, psd_client *editor, void *context)
{
    const load *l = context;
    if (!l->manifest)
        return load_table(r, l, editor, &(filling){.name = l->table});
    json_t *tables = json_object_get(l->manifest, "tables");
    for (size_t i = 0; i < json_array_size(tables); i++) {
        manifest_entry entry;
        PSD_TRY(manifest_entry_parse(json_array_get(tables, i), &entry));
        if (!l->table || json_array_size(tables) == 1 || !strcmp(l->table, entry.name))
            PSD_TRY(
                load_table(r, l, editor,
                           &(filling){.name = l->table ? l->table : entry.name, .entry = &entry}));
    }
    if (l->table && !json_array_size(l->results))
        return psd_fail(PSD_ENOTFOUND, "the dump has no table \"%s\"", l->table);
    return 0;
}

static int plan_load(const request *r, load *l)
{
    const char *path = r->arguments[r->argument_count - 1];
    path = strcmp(path, "-") ? path : NULL;
    l->table = r->argument_count > 1 ? r->arguments[0] : NULL;
    PSD_TRY(format_choose(r->values[OPT_FORMAT], path, &l->format));
    if (path && access(path, F_OK))
        return fail_file("open", path);
    if (path)
        PSD_TRY(manifest_find(path, l->format, &l->manifest));
    const file_format *asked = l->format;
    if (l->manifest)
        PSD_TRY(format_choose(json_string_value(json_object_get(l->manifest, "format")), NULL,
                              &l->format));
    else if (!l->table)
        return psd_fail(PSD_EINVAL,
                        "%s has no manifest to name the table; usage: psctl load TABLE PATH",
                        r->arguments[0]);
    else if (path && path_is_folder(path) && l->format == &text_format)
        return psd_fail(PSD_EINVAL,
                        "%s holds neither a manifest nor emb_vector; for Paddle's parts, "
                        "give --format paddle",
                        path);
    if (r->values[OPT_FORMAT] && asked != l->format)
        return psd_fail(PSD_EMISMATCH, "the manifest says that the dump is %s, not %s",
                        l->format->name, asked->name);
    PSD_TRY(file_options_from(r, l->format, &l->options));
    l->options.path = path;
    return 0;
}

int run_load(const request *r)
{
    load l = {.results = json_array()};
    int rc = plan_load(r, &l);
    if (rc == 0 && (rc = psd_pool_open(psd_core_count(), &l.options.pool)) == 0) {
        rc = with_editor(r, load_tables, &l);
        psd_pool_close(l.options.pool);
    }
    json_decref(l.manifest);
    return report_table(r, rc, l.results, "name created width optimizer rows deleted");
}
