/* Any bytes in a checkpoint's files, with checksums that agree: they load, or count as damaged. */
#include <stdlib.h>

#include "core/hash.h"
#include "tests/fuzz/fuzz.h"
#include "tests/server/bare.h"

static int read_rows(const psd_image *image, const PsdCommit *commit)
{
    psd_buffer entries = {0};
    int rc = 0;
    for (size_t i = 0; i < commit->n_tables && rc == 0; i++) {
        psd_rowset *set = NULL;
        rc = psd_rowset_open(commit->tables[i], NULL, &set);
        for (uint32_t partition = 0; partition < PSD_PARTITIONS && rc == 0; partition++) {
            if (!psd_image_tally(image, commit->tables[i], partition).records)
                continue;
            rc = psd_partition_load(set, image, partition, "loading");
            if (rc == 0)
                rc = psd_rowset_collect(set, partition, 0, PSD_HASH_END, &entries);
        }
        psd_rowset_release(set);
    }
    psd_buffer_free(&entries);
    return rc;
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    support_path path;
    psd_folder folder = {0};
    psd_archive archive = {0};
    if (!support_folder_create(path))
        abort();
    bundle_unpack(data, size, true, path);
    if (psd_folder_open(&folder, path, false) || psd_archive_load(&archive, &folder, false))
        abort();
    for (size_t i = 0; i < archive.n_commits; i++) {
        psd_image *image = NULL;
        int rc = psd_image_open(&folder, archive.commits[i], 0, PSD_PARTITIONS, &image);
        if (rc == 0 && (rc = read_rows(image, archive.commits[i])) == 0)
            rc = psd_image_verify(image, false, &(uint64_t){0});
        if (rc != 0 && rc != PSD_ECORRUPT)
            abort();
        psd_image_close(image);
    }
    psd_archive_free(&archive);
    psd_folder_close(&folder);
    support_folder_remove(path);
    return 0;
}
