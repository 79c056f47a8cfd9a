/* edit.c: the commands that change a job's tables, apart from load. */
#include <inttypes.h>

#include "cli/spec.h"
#include "core/spec.h"

static int create(const request *r, psd_client *editor, void *spec)
{
    psd_table *table;
    return psd_table_create(editor, r->arguments[0], spec, &table);
}

int run_create(const request *r)
{
    psd_table_spec spec = spec_default(PSD_ROWWISE_ADAGRAD);
    if (!r->values[OPT_WIDTH])
        return psd_fail(PSD_EINVAL, "create needs --width");
    PSD_TRY(spec_from_options(r, &spec));
    PSD_TRY(psd_spec_check(&spec));
    const char *name = r->arguments[0];
    return report_done(r, with_editor(r, create, &spec), json_pack("{s:s}", "created", name),
                       "created table \"%s\"", name);
}

static int clone_table(const request *r, psd_client *editor, void *unused)
{
    (void)unused;
    return psd_table_clone(editor, r->arguments[0], r->arguments[1], r->values[OPT_WITH_ROWS]);
}

int run_clone(const request *r)
{
    return report_done(r, with_editor(r, clone_table, NULL),
                       json_pack("{s:s}", "created", r->arguments[1]),
                       "cloned \"%s\" as \"%s\", %s", r->arguments[0], r->arguments[1],
                       r->values[OPT_WITH_ROWS] ? "with its rows" : "without its rows");
}

static int rename_table(const request *r, psd_client *editor, void *unused)
{
    (void)unused;
    return psd_table_rename(editor, r->arguments[0], r->arguments[1]);
}

int run_rename(const request *r)
{
    return report_done(r, with_editor(r, rename_table, NULL),
                       json_pack("{s:s, s:s}", "renamed", r->arguments[0], "to", r->arguments[1]),
                       "renamed \"%s\" to \"%s\"", r->arguments[0], r->arguments[1]);
}

int drop_table(const request *r, psd_client *editor, const char *name)
{
    psd_table_info info;
    PSD_TRY(table_info(editor, name, &info));
    PSD_TRY(confirm(r, "delete table \"%s\" of job \"%s\", with its %" PRIu64 " rows", name,
                    request_job(r), info.rows));
    return psd_table_drop(editor, name);
}

static int drop(const request *r, psd_client *editor, void *unused)
{
    (void)unused;
    return drop_table(r, editor, r->arguments[0]);
}

int run_drop(const request *r)
{
    const char *name = r->arguments[0];
    return report_done(r, with_editor(r, drop, NULL), json_pack("{s:s}", "dropped", name),
                       "dropped table \"%s\"", name);
}

static int drop_job(const request *r, psd_admin *admin)
{
    const char *job = r->options.job;
    PSD_TRY(confirm(r, "delete job \"%s\", with all its tables and checkpoints, for good", job));
    return report_done(r, psd_admin_drop_job(admin), json_pack("{s:s}", "dropped", job),
                       "dropped job \"%s\"", job);
}

int run_drop_job(const request *r)
{
    request named = *r;
    named.options.job = r->arguments[0];
    return with_admin(&named, drop_job);
}

typedef struct shrinking {
    psd_shrink_rule rule;
    uint64_t deleted, kept;
} shrinking;

static int shrink(const request *r, psd_client *editor, void *context)
{
    shrinking *s = context;
    psd_table *table;
    PSD_TRY(psd_table_open(editor, r->arguments[0], NULL, &table));
    if (!r->values[OPT_DRY_RUN])
        PSD_TRY(confirm(r, "delete rows of table \"%s\" in job \"%s\"", r->arguments[0],
                        request_job(r)));
    PSD_TRY(psd_admin_shrink(table, &s->rule, &s->deleted, &s->kept));
    return r->values[OPT_DRY_RUN] != NULL;
}

int run_shrink(const request *r)
{
    shrinking s = {.rule = {.expire = r->values[OPT_MAX_UNSEEN],
                            .decay = r->values[OPT_DECAY] || r->values[OPT_DELETE_THRESHOLD],
                            .decay_rate = 1}};
    if (!s.rule.expire && !s.rule.decay)
        return psd_fail(PSD_EINVAL, "shrink needs --max-unseen, --decay or --delete-threshold");
    uint64_t max_unseen = 0;
    PSD_TRY(option_quantity(r, OPT_MAX_UNSEEN, PSD_UNIT_COUNT, 0, INT32_MAX, &max_unseen));
    s.rule.max_unseen = (uint32_t)max_unseen;
    PSD_TRY(option_real(r, OPT_DECAY, &s.rule.decay_rate));
    PSD_TRY(option_real(r, OPT_DELETE_THRESHOLD, &s.rule.delete_threshold));
    PSD_TRY(with_editor(r, shrink, &s));
    bool dry = r->values[OPT_DRY_RUN];
    return report_done(r, 0,
                       json_pack("{s:I, s:I, s:b}", "deleted", (json_int_t)s.deleted, "kept",
                                 (json_int_t)s.kept, "dry_run", dry),
                       "%s %" PRIu64 " rows, %s %" PRIu64, dry ? "would delete" : "deleted",
                       s.deleted, dry ? "and keep" : "and kept", s.kept);
}
