/* export.c: a checkpoint as a folder of its own, with one commit record and one parentless part.
 * That is also a valid checkpoint_dir. */
#include "client/client.h"
#include "core/hash.h"
#include "server/archive.h"
#include "server/part.h"

#define IMPORT_BYTES (16U << 20) /* sent at a time */

typedef struct journey {
    psd_client *client;
    psd_folder folder;
    psd_archive archive;
    psd_buffer states;
    psd_progress *progress;
    void *context;
    uint64_t rows, total_rows;

    /* Of an import. */
    PsdCommit *commit;
    psd_image *image;
    psd_buffer entries;
    size_t stride;
} journey;

static void advance(journey *j, uint64_t rows)
{
    j->rows += rows;
    if (j->progress)
        j->progress(j->context, j->rows, j->total_rows);
}

static int finish(journey *j, int code)
{
    psd_abandon(j->client);
    psd_image_close(j->image);
    psd_archive_free(&j->archive);
    psd_folder_close(&j->folder);
    psd_buffer_free(&j->states);
    psd_buffer_free(&j->entries);
    return code;
}

static uint32_t partition_of(const uint8_t *entry)
{
    return psd_hash_partition(psd_key_hash(psd_key_at(entry)));
}

/* A piece of a scan has its entries in the order of their partitions. */
static int write_scan(journey *j, psd_scan *scan, const PsdTable *table, psd_part_writer *writer)
{
    size_t row_bytes = psd_row_bytes(psd_table_layout(table));
    size_t stride = PSD_KEY_BYTES + row_bytes;
    psd_tally tallies[PSD_PARTITIONS] = {0};
    for (;;) {
        const uint8_t *entry = NULL;
        size_t count;
        uint64_t rows = 0;
        PSD_TRY(psd_scan_entries(scan, &entry, &count));
        if (!count)
            return 0;
        for (const uint8_t *start = entry, *end = entry + count * stride; start < end;
             start = entry) {
            uint32_t partition = partition_of(start);
            psd_tally *tally = &tallies[partition];
            for (; entry < end && partition_of(entry) == partition; entry += stride) {
                bool exists = *psd_record_flags(entry + PSD_KEY_BYTES, row_bytes) & PSD_ROW_EXISTS;
                tally->records++;
                tally->rows += exists;
                rows += exists;
            }
            PSD_TRY(psd_part_add(writer, table, partition, *tally, start, (size_t)(entry - start)));
        }
        advance(j, rows);
    }
}

static int write_part(journey *j, const PsdCommit *commit, PsdPart *part)
{
    psd_part_writer writer;
    int rc = psd_part_begin(&writer, &j->folder, part, NULL);
    for (size_t i = 0; i < commit->n_tables && rc == 0; i++) {
        psd_table *table;
        psd_scan *scan = NULL;
        rc = psd_table_open(j->client, commit->tables[i]->name, NULL, &table);
        if (rc == 0 && (rc = psd_scan_open(table, &scan)) == 0)
            rc = write_scan(j, scan, commit->tables[i], &writer);
        psd_scan_close(scan);
    }
    part->rows = j->rows;
    if (rc == 0 && (rc = psd_part_finish(&writer, part)) == 0)
        rc = psd_file_publish(&writer.file);
    psd_part_end(&writer);
    return rc;
}

static int refuse_any_file(void *folder, const char *name)
{
    return psd_fail(PSD_EEXIST, "the folder %s is not empty: it has %s", (const char *)folder,
                    name);
}

static int export_to(journey *j, psd_options options, const char *path)
{
    options.mode = PSD_MODE_READ_ONLY;
    options.device = "cpu";
    PSD_TRY(psd_open(&options, &j->client));
    PSD_TRY(psd_lookup(&j->client->cluster, j->client->origin_id, &j->states));
    PSD_TRY(psd_folder_open(&j->folder, path, true));
    PSD_TRY(psd_folder_list(&j->folder, refuse_any_file, (void *)path));
    PsdCommit commit = *j->client->origin;
    PsdPart part = PSD_PART__INIT;
    PsdPart *parts[] = {&part};
    j->total_rows = psd_commit_entry(&commit).rows;
    j->archive.folder = &j->folder;
    part.id = commit.id;
    part.end = PSD_PARTITIONS;
    commit.parts = parts;
    commit.n_parts = 1;
    int rc = write_part(j, &commit, &part);
    if (rc == 0 && (rc = psd_archive_put(&j->archive, &commit, &j->states)) == 0)
        return 0;
    char name[PSD_FILE_NAME_BYTES];
    psd_part_name(&part, name);
    (void)psd_folder_remove(&j->folder, name);
    return rc;
}

int psd_admin_export(const psd_options *options, const char *folder, psd_progress *progress,
                     void *context)
{
    journey j = {.progress = progress, .context = context};
    PSD_TRY(psd_check_size(options));
    if (options->live)
        return psd_fail(PSD_EINVAL, "only a checkpoint can be exported, not live rows");
    return finish(&j, export_to(&j, *options, folder));
}

/* Opens the newest checkpoint of the folder's only job. */
static int open_folder(journey *j, const char *path)
{
    const psd_archive *archive = &j->archive;
    PSD_TRY(psd_folder_open(&j->folder, path, false));
    PSD_TRY(psd_archive_load(&j->archive, &j->folder, false));
    if (!archive->n_commits)
        return psd_fail(PSD_ENOTFOUND, "the folder %s holds no checkpoint: it has no .commit file",
                        path);
    j->commit = archive->commits[archive->n_commits - 1];
    for (size_t i = 0; i < archive->n_commits; i++)
        if (archive->commits[i]->job_hash != j->commit->job_hash)
            return psd_fail(PSD_EINVAL, "the folder %s holds checkpoints of several jobs", path);
    PSD_TRY(psd_archive_states(archive, j->commit, &j->states));
    j->total_rows = psd_commit_entry(j->commit).rows;
    return psd_image_open(&j->folder, j->commit, 0, PSD_PARTITIONS, &j->image);
}

int psd_admin_verify_folder(const char *folder, int (*visit)(void *, const psd_checkpoint_info *),
                            void *context)
{
    journey j = {0};
    int rc = open_folder(&j, folder);
    if (rc == 0 && (rc = psd_image_verify(j.image, false, &(uint64_t){0})) == 0 && visit) {
        char id[PSD_ID_BYTES];
        PsdCheckpointEntry entry = psd_commit_entry(j.commit);
        psd_checkpoint_info info = psd_checkpoint_info_of(&entry, id);
        info.latest = true;
        rc = visit(context, &info);
    }
    return finish(&j, rc);
}

static int gather(void *context, const uint8_t *entries, size_t count)
{
    journey *j = context;
    return psd_buffer_append(&j->entries, entries, count * j->stride);
}

static int import_table(journey *j, const PsdTable *record)
{
    psd_table_spec spec;
    psd_table *table;
    PSD_TRY(psd_table_get_spec(record, &spec));
    PSD_TRY(psd_table_create(j->client, record->name, &spec, &table));
    PSD_TRY(psd_table_adopt(table, record));
    j->stride = PSD_KEY_BYTES + table->row_bytes;
    for (uint32_t partition = 0; partition < PSD_PARTITIONS; partition++) {
        PSD_TRY(psd_image_read(j->image, record, partition, "loading", gather, j));
        j->rows += psd_image_tally(j->image, record, partition).rows;
        if (j->entries.size < IMPORT_BYTES && partition + 1 < PSD_PARTITIONS)
            continue;
        PSD_TRY(psd_store_entries(table, &j->entries));
        j->entries.size = 0;
        advance(j, 0);
    }
    return 0;
}

static int import_from(journey *j, const psd_options *options, const char *path)
{
    PSD_TRY(open_folder(j, path));
    PSD_TRY(psd_admin_edit(options, &j->client));
    psd_client *client = j->client;
    if (client->origin->n_tables)
        return psd_fail(PSD_EEXIST,
                        "job \"%s\" has tables already: import into another, or drop it",
                        client->cluster.job);
    for (size_t i = 0; i < j->commit->n_tables; i++)
        PSD_TRY(import_table(j, j->commit->tables[i]));
    client->warm_start = true;
    PSD_TRY(psd_step(client, j->commit->step, j->states.data, j->states.size));
    client->imported = j->commit;
    client->uneven = j->commit->uneven;
    PSD_TRY(psd_checkpoint(client, *j->commit->name ? j->commit->name : NULL));
    j->client = NULL;
    return psd_close(client);
}

int psd_admin_import(const psd_options *options, const char *folder, psd_progress *progress,
                     void *context)
{
    journey j = {.progress = progress, .context = context};
    return finish(&j, import_from(&j, options, folder));
}
