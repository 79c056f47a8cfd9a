/* part.h: the files that hold rows. docs/formats.md has their bytes.
 *
 * A part covers a run of partitions, and holds the entries that changed since its parent part, or
 * all of them if it has none. Applying a chain's entries in order, oldest part first, gives the
 * rows. An image is the chains of one checkpoint.
 *
 * (1) A published part never changes, except that a merge replaces it with a parentless one of the
 *     same name, seal and meaning.
 * (2) Whoever names a part also names its seal, so a file from another history is noticed. */
#ifndef PSD_SERVER_PART_H
#define PSD_SERVER_PART_H

#include "server/folder.h"

#define PSD_MAX_CHAIN 256

typedef struct psd_part_header {
    char magic[4];
    uint32_t version;
    uint32_t first, end;
    uint64_t id, seal;
    uint64_t parent, parent_seal; /* zero for none */
    uint64_t directory_offset, directory_checksum;
    uint64_t checksum; /* of the bytes before it */
} psd_part_header;

typedef struct psd_section {
    uint64_t table;
    uint32_t partition, lineage, row_bytes, entries;
    uint64_t offset, checksum;
    psd_tally tally; /* in its partition's last section: with that applied */
} psd_section;

void psd_part_name(const PsdPart *part, char name[PSD_FILE_NAME_BYTES]);

/* Fills the id and the partitions, and returns what follows ".part"; NULL for any other name. */
const char *psd_part_parse_name(const char *name, PsdPart *part);

/* Reads only the header. */
int psd_part_parent(const psd_folder *folder, const PsdPart *part, uint64_t *parent);

typedef struct psd_part_writer {
    psd_file file;
    psd_part_header header;
    const char *activity;
    pthread_mutex_t lock; /* of the rest */
    psd_spool spool;
    psd_buffer directory; /* psd_section */
} psd_part_writer;

/* `part` gives the id and the partitions, and the seal if it replaces a part. `parent` may be NULL.
 * psd_part_end follows, even after a failure. */
int psd_part_begin(psd_part_writer *writer, const psd_folder *folder, const PsdPart *part,
                   const PsdPart *parent);

/* Files some entries of one partition. Threads may add different partitions at once. */
int psd_part_add(psd_part_writer *writer, const PsdTable *table, uint32_t partition,
                 psd_tally tally, const uint8_t *entries, size_t bytes);

/* Writes the rest, and fills in the part's seal and bytes. psd_file_publish then makes it count. */
int psd_part_finish(psd_part_writer *writer, PsdPart *part);
void psd_part_end(psd_part_writer *writer);

/* Immutable, so any threads may read it at once. It keeps its files open. */
typedef struct psd_image psd_image;

/* Opens the chains that a checked commit has for partitions first up to end. */
int psd_image_open(const psd_folder *folder, const PsdCommit *commit, uint32_t first, uint32_t end,
                   psd_image **image);
void psd_image_close(psd_image *image);

typedef int psd_entry_visitor(void *context, const uint8_t *entries, size_t count);

/* Visits a partition's entries in order. Those saved before a fork changed the table's optimizer
 * come with fresh state. */
int psd_image_read(const psd_image *image, const PsdTable *table, uint32_t partition,
                   const char *activity, psd_entry_visitor *visit, void *context);
psd_tally psd_image_tally(const psd_image *image, const PsdTable *table, uint32_t partition);

/* Reads back every section of its partitions. Unless a load will follow, the page cache is reused
 * on the way, which is quicker than filling it. */
int psd_image_verify(const psd_image *image, bool will_load, uint64_t *bytes);

typedef struct psd_chain_shape {
    size_t depth;
    uint64_t base_bytes, increment_bytes;
    bool extensible; /* one chain, of just these partitions and of the commit's lineages */
    bool unlisted;   /* it has rows of a table that the commit lacks */
} psd_chain_shape;

psd_chain_shape psd_image_shape(const psd_image *image, const PsdCommit *commit);

#endif
