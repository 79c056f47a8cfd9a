/* dump.c: psctl dump. A dump is written under another name, and renamed once it is whole. */
#include <dirent.h>
#include <errno.h>
#include <inttypes.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

#include "cli/files.h"
#include "cli/manifest.h"
#include "cli/spec.h"
#include "core/system.h"

typedef struct dump {
    const request *request;
    const file_format *format;
    const char *since;
    bool state, all;
    file_options options;
    psd_client *client;
    json_t *manifest;
    char target[PATH_MAX]; /* empty for standard output */
    char staged[PATH_MAX]; /* empty if the target takes the rows as they come */
} dump;

typedef struct copying {
    row_writer *writer; /* NULL to count only */
    uint64_t rows, deleted;
} copying;

static int copy_rows(void *context, const psd_changes *batch)
{
    copying *c = context;
    c->rows += batch->rows.count;
    c->deleted += batch->deleted_count;
    return c->writer ? c->writer->write(c->writer, batch) : 0;
}

static int scan_table(const dump *d, psd_table *table, const psd_table_info *info, copying *c)
{
    progress shown = progress_start(c->writer ? "dumping" : "counting", info->name);
    if (!*d->target && isatty(STDOUT_FILENO))
        shown.verb = NULL;
    return scan_rows(table, d->since, d->since ? 0 : info->rows, &shown, copy_rows, c);
}

static int set_counts(json_t *entry, const copying *c)
{
    PSD_TRY(report_set(entry, "rows", json_integer((json_int_t)c->rows)));
    return report_set(entry, "deleted", json_integer((json_int_t)c->deleted));
}

static int describe(const dump *d, psd_table *table, json_t *entry)
{
    PSD_TRY(add_history(entry, table));
    PSD_TRY(report_set(entry, "missing_key",
                       json_pack("{s:s, s:s}", "evaluation", "zeros", "training", "initializer")));
    PSD_TRY(report_set(entry, "state", json_boolean(d->state)));
    PSD_TRY(report_set(entry, "increment", json_boolean(d->since)));
    if (!d->since || !*d->staged || d->request->values[OPT_NO_DIGEST])
        return 0;
    uint64_t digest;
    uint64_t rows;
    PSD_TRY(psd_digest(table, &digest, &rows));
    return report_set(entry, "digest", json_hash(digest));
}

static int create_file(const dump *d, const char *path, const file_shape *shape, json_t *entry,
                       row_writer **writer)
{
    file_options options = d->options;
    options.path = path;
    json_t *alone = json_copy(d->manifest);
    int rc = report_set(alone, "tables", json_pack("[O]", entry));
    char *text = rc == 0 ? manifest_text(alone) : NULL;
    options.metadata = text;
    rc = text ? d->format->create(&options, shape, writer) : psd_no_memory();
    free(text);
    json_decref(alone);
    return rc;
}

static int dump_table(const dump *d, const psd_table_info *info, const char *path, json_t *entry)
{
    psd_table *table;
    PSD_TRY(psd_table_open(d->client, info->name, NULL, &table));
    PSD_TRY(describe(d, table, entry));
    copying counted = {.rows = info->rows};
    if (d->format->counts_first && d->since) {
        counted.rows = 0;
        PSD_TRY(scan_table(d, table, info, &counted));
    }
    PSD_TRY(set_counts(entry, &counted));
    file_shape shape = {info->spec.optimizer.kind, info->spec.width, d->state, counted.rows,
                        counted.deleted};
    copying c = {0};
    PSD_TRY(create_file(d, path, &shape, entry, &c.writer));
    int rc = scan_table(d, table, info, &c);
    if (rc == 0 && d->format->counts_first && (c.rows != shape.rows || c.deleted != shape.deleted))
        rc = psd_fail(PSD_EBUSY, "table \"%s\" changed while it was read; dump a checkpoint",
                      info->name);
    int closed = c.writer->close(c.writer, rc == 0);
    PSD_TRY(rc);
    PSD_TRY(closed);
    return set_counts(entry, &c);
}

static int dump_one(void *context, const psd_table_info *info)
{
    const dump *d = context;
    const char *name = info->name;
    json_t *tables = json_object_get(d->manifest, "tables");
    json_t *entry = table_to_json(info);
    PSD_TRY(report_add(tables, entry));
    if (!d->all)
        return dump_table(d, info, *d->staged ? d->staged : *d->target ? d->target : NULL, entry);

    /* A name that would not do for a file gives way to its number. */
    char path[PATH_MAX];
    if (strchr(name, '/') || *name == '.' || *name == '%')
        PSD_TRY(
            path_format(path, "%s/%%%zu%s", d->staged, json_array_size(tables), d->format->suffix));
    else
        PSD_TRY(path_format(path, "%s/%s%s", d->staged, name, d->format->suffix));
    PSD_TRY(dump_table(d, info, path, entry));
    return report_set(entry, "file", json_string(basename(path)));
}

static int dump_tables(dump *d)
{
    if (d->all)
        return mkdir(d->staged, 0777) ? fail_file("create", d->target)
                                      : psd_table_list(d->client, dump_one, d);
    psd_table_info info;
    PSD_TRY(table_info(d->client, d->request->arguments[0], &info));
    return dump_one(d, &info);
}

static int start_manifest(dump *d)
{
    psd_checkpoint_info checkpoint = {0};
    if (d->request->options.live)
        PSD_TRY(psd_last_step(d->client, &checkpoint.step, NULL, NULL));
    else
        PSD_TRY(psd_admin_checkpoint_of(d->client, &checkpoint));
    d->manifest = json_pack("{s:i, s:s, s:s, s:s?, s:s?, s:I, s:s?, s:[]}", "psd_manifest",
                            MANIFEST_VERSION, "format", d->format->name, "job",
                            request_job(d->request), "checkpoint", checkpoint.id, "checkpoint_name",
                            checkpoint.name && *checkpoint.name ? checkpoint.name : NULL, "step",
                            (json_int_t)checkpoint.step, "since", d->since, "tables");
    return d->manifest ? 0 : psd_no_memory();
}

static int publish(const dump *d)
{
    char staged[PATH_MAX];
    char target[PATH_MAX];
    if (d->all || d->format->is_folder) {
        PSD_TRY(path_format(staged, "%s/" MANIFEST_IN_FOLDER, d->staged));
        PSD_TRY(manifest_write(d->manifest, staged));
    }
    if (d->all || d->format->is_folder || d->format->counts_first)
        return path_publish(d->staged, d->target);

    /* An older dump's manifest goes first, so that it never describes the new rows. */
    PSD_TRY(path_format(staged, "%s" MANIFEST_SUFFIX, d->staged));
    PSD_TRY(path_format(target, "%s" MANIFEST_SUFFIX, d->target));
    int rc = manifest_write(d->manifest, staged);
    if (rc == 0 && unlink(target) && errno != ENOENT)
        rc = fail_file("remove", target);
    if (rc == 0)
        rc = path_publish(d->staged, d->target);
    if (rc == 0)
        rc = path_publish(staged, target);
    path_discard(staged);
    return rc;
}

/* A finished dump is renamed over an existing folder, which must allow that. */
static int check_folder(const char *path, const struct stat *status)
{
    DIR *folder = opendir(path);
    int entries = 0;
    while (folder && entries <= 2 && readdir(folder))
        entries++;
    if (!folder || closedir(folder) || entries > 2)
        return psd_fail(PSD_EEXIST, "%s exists, and is not an empty folder", path);
    char above[PATH_MAX];
    struct stat parent;
    PSD_TRY(path_format(above, "%s/..", path));
    if (!stat(above, &parent) && parent.st_dev != status->st_dev)
        return psd_fail(PSD_EINVAL, "%s is a mount point; name a new folder inside it", path);
    return 0;
}

static int choose_paths(dump *d, const char *output)
{
    bool folder = d->all || d->format->is_folder;
    if (!output || !*output || !strcmp(output, "-") || !strcmp(output, "/dev/stdout"))
        return folder ? psd_fail(PSD_EINVAL, "%s needs --output, for a folder",
                                 d->all ? "a dump of all tables" : "this format")
                      : 0;
    if (text_ends_with(output, ".gz"))
        return psd_fail(PSD_EINVAL, "psctl does not compress; pipe the dump through gzip");
    PSD_TRY(path_format(d->target, "%s", output));
    struct stat status;
    if (!stat(output, &status)) {
        if (folder)
            PSD_TRY(check_folder(output, &status));
        else if (!S_ISREG(status.st_mode))
            return 0;
        if (!realpath(output, d->target))
            return fail_file("open", output);
        /* The new dump is no more open to others than what it replaces. */
        umask(~status.st_mode & (S_IRWXG | S_IRWXO));
    }
    for (size_t end = strlen(d->target); folder && end > 1 && d->target[--end] == '/';)
        d->target[end] = 0;
    return path_format(d->staged, "%s.partial-%d", d->target, getpid());
}

static int plan_dump(const request *r, dump *d)
{
    const char *output = r->values[OPT_OUTPUT];
    *d = (dump){.request = r, .since = r->values[OPT_SINCE], .all = !r->argument_count};
    PSD_TRY(format_choose(r->values[OPT_FORMAT], output, &d->format));
    d->state = r->values[OPT_STATE] || d->since || d->format->state == STATE_ALWAYS;
    if (d->since && !d->format->holds_deletions)
        return psd_fail(PSD_EINVAL,
                        "the %s format cannot hold deletions, so --since needs text or "
                        "safetensors",
                        d->format->name);
    if (r->values[OPT_NO_DIGEST] && !d->since)
        return psd_fail(PSD_EINVAL, "--no-digest goes with --since");
    PSD_TRY(file_options_from(r, d->format, &d->options));
    PSD_TRY(choose_paths(d, output));
    d->options.json = r->values[OPT_JSON] && !*d->target;
    if (d->options.json && d->format != &text_format)
        return psd_fail(PSD_EINVAL, "without --output, --json is the format");
    return 0;
}

static int report(const dump *d)
{
    if (d->request->values[OPT_JSON])
        return report_json(0, json_incref(d->manifest));
    report_print_table(json_object_get(d->manifest, "tables"),
                       d->since ? "name width rows deleted" : "name width rows");
    printf("wrote step %lld to %s\n", json_integer_value(json_object_get(d->manifest, "step")),
           d->request->values[OPT_OUTPUT]);
    return 0;
}

int run_dump(const request *r)
{
    dump d;
    PSD_TRY(plan_dump(r, &d));
    PSD_TRY(open_reader(r, &d.client));
    int rc = psd_pool_open(psd_core_count(), &d.options.pool);
    if (rc == 0) {
        rc = start_manifest(&d);
        if (rc == 0)
            rc = dump_tables(&d);
        psd_pool_close(d.options.pool);
    }
    psd_abandon(d.client);
    if (rc == 0 && *d.staged && (rc = publish(&d)) == 0)
        rc = report(&d);
    if (rc < 0 && *d.staged)
        path_discard(d.staged);
    json_decref(d.manifest);
    return rc;
}
