/* checkpoints.c: psctl checkpoint. */
#include <inttypes.h>
#include <string.h>

#include "cli/files.h"
#include "cli/spec.h"

static int add_checkpoint(void *list, const psd_checkpoint_info *c)
{
    return report_add(list, json_pack("{s:s, s:s, s:I, s:I, s:i, s:i, s:I, s:I, s:b, s:b}", "id",
                                      c->id, "name", c->name, "step", (json_int_t)c->step, "time",
                                      (json_int_t)c->time, "tables", c->tables, "ranks", c->ranks,
                                      "rows", (json_int_t)c->rows, "bytes", (json_int_t)c->bytes,
                                      "latest", c->latest, "damaged", c->damaged));
}

static int list(const request *r, psd_admin *admin)
{
    json_t *found = json_array();
    return report_table(r, psd_admin_checkpoints(admin, add_checkpoint, found), found,
                        "id name step time tables rows bytes latest damaged");
}

int run_checkpoint_list(const request *r)
{
    return with_admin(r, list);
}

static int verify_on_servers(const request *r, psd_admin *admin)
{
    uint64_t bytes = 0;
    int rc = psd_admin_verify(admin, r->arguments[0], &bytes);
    return report_done(r, rc, json_pack("{s:b, s:I}", "whole", true, "bytes", (json_int_t)bytes),
                       "the checkpoint is whole: %s read back",
                       psd_quantity_rounded((double)bytes, PSD_UNIT_BYTES).text);
}

static int report_folder(void *context, const psd_checkpoint_info *c)
{
    return report_done(context, 0,
                       json_pack("{s:b, s:I, s:i, s:I}", "whole", true, "step", (json_int_t)c->step,
                                 "tables", c->tables, "rows", (json_int_t)c->rows),
                       "the folder is whole: step %" PRIu64 ", %u tables, %" PRIu64 " rows",
                       c->step, c->tables, c->rows);
}

int run_checkpoint_verify(const request *r)
{
    const char *name = r->arguments[0];
    if (name && path_is_folder(name))
        return psd_admin_verify_folder(name, report_folder, (void *)r);
    return with_admin(r, verify_on_servers);
}

static int restore(const request *r, psd_admin *admin)
{
    const char *name = r->arguments[0];
    PSD_TRY(confirm(r,
                    "take job \"%s\" back to checkpoint \"%s\", and lose later work that no named "
                    "checkpoint holds",
                    request_job(r), name));
    return report_done(r, psd_admin_restore(admin, name), json_pack("{s:s}", "restored", name),
                       "job \"%s\" is back at checkpoint \"%s\"", request_job(r), name);
}

int run_checkpoint_restore(const request *r)
{
    return with_admin(r, restore);
}

/* Of "[CHECKPOINT] LAST". */
static const char *optional_checkpoint(const request *r)
{
    return r->argument_count > 1 ? r->arguments[0] : NULL;
}

static int fork_job(const request *r, psd_admin *admin)
{
    bool changed = r->values[OPT_OPTIMIZER];
    if (!changed && r->given & (TAKES_OPTIMIZER | TAKES(TABLE)))
        return psd_fail(PSD_EINVAL, "--rate, --set and --table go with --optimizer");
    psd_fork_change change = {r->values[OPT_TABLE], spec_default(PSD_SGD).optimizer};
    PSD_TRY(optimizer_from_options(r, &change.optimizer));
    const char *job = r->arguments[r->argument_count - 1];
    return report_done(r, psd_admin_fork(admin, optional_checkpoint(r), job, &change, changed),
                       json_pack("{s:s}", "job", job), "forked job \"%s\"", job);
}

int run_checkpoint_fork(const request *r)
{
    return with_admin(r, fork_job);
}

static int drop(const request *r, psd_admin *admin)
{
    const char *name = r->arguments[0];
    PSD_TRY(confirm(r, "delete checkpoint \"%s\" of job \"%s\"", name, request_job(r)));
    return report_done(r, psd_admin_drop_checkpoint(admin, name),
                       json_pack("{s:s}", "dropped", name), "dropped checkpoint \"%s\"", name);
}

int run_checkpoint_drop(const request *r)
{
    return with_admin(r, drop);
}

static void on_progress(void *context, uint64_t rows, uint64_t total_rows)
{
    progress_show(context, rows, total_rows ? (double)rows / (double)total_rows : 0);
}

static int copy_folder(const request *r, bool exporting)
{
    psd_options options = r->options;
    options.checkpoint = optional_checkpoint(r);
    const char *folder = r->arguments[r->argument_count - 1];
    progress shown = progress_start(exporting ? "exporting" : "importing", request_job(r));
    int rc =
        (exporting ? psd_admin_export : psd_admin_import)(&options, folder, on_progress, &shown);
    progress_end(&shown);
    const char *verb = exporting ? "exported" : "imported";
    return report_done(r, rc, json_pack("{s:s}", verb, request_job(r)), "%s job \"%s\" %s %s", verb,
                       request_job(r), exporting ? "to" : "from", folder);
}

int run_checkpoint_export(const request *r)
{
    return copy_folder(r, true);
}

int run_checkpoint_import(const request *r)
{
    return copy_folder(r, false);
}
