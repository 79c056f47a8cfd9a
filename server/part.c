#include "server/part.h"

#include <fcntl.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

#include "core/hash.h"

#define PART_MAGIC "PSDP"
#define SECTION_BYTES (4U << 20) /* at most */

typedef struct part_file {
    psd_file file;
    psd_part_header header;
    psd_section *sections; /* by table, partition and offset */
    size_t count;
} part_file;

/* The files of each chain are together, newest first. */
struct psd_image {
    uint32_t first, end;
    size_t count;
    part_file *files;
};

void psd_part_name(const PsdPart *part, char name[PSD_FILE_NAME_BYTES])
{
    (void)snprintf(name, PSD_FILE_NAME_BYTES, "%016" PRIx64 "-%04u-%04u.part", part->id,
                   part->first, part->end);
}

const char *psd_part_parse_name(const char *name, PsdPart *part)
{
    char *at;
    char canonical[PSD_FILE_NAME_BYTES];
    *part = (PsdPart)PSD_PART__INIT;
    part->id = strtoull(name, &at, 16);
    if (*at == '-')
        part->first = (uint32_t)strtoul(at + 1, &at, 10);
    if (*at == '-')
        part->end = (uint32_t)strtoul(at + 1, &at, 10);
    psd_part_name(part, canonical);
    return strncmp(name, canonical, strlen(canonical)) == 0 ? name + strlen(canonical) : NULL;
}

static uint64_t header_checksum(const psd_part_header *header)
{
    return psd_checksum(header, offsetof(psd_part_header, checksum));
}

static int compare_sections(const void *left, const void *right)
{
    const psd_section *a = left;
    const psd_section *b = right;
    if (a->table != b->table)
        return a->table < b->table ? -1 : 1;
    if (a->partition != b->partition)
        return a->partition < b->partition ? -1 : 1;
    return (a->offset > b->offset) - (a->offset < b->offset);
}

static size_t section_bytes(const psd_section *section)
{
    return section->entries * (PSD_KEY_BYTES + section->row_bytes);
}

/* ---- Writing ---- */

int psd_part_begin(psd_part_writer *writer, const psd_folder *folder, const PsdPart *part,
                   const PsdPart *parent)
{
    char name[PSD_FILE_NAME_BYTES];
    psd_part_name(part, name);
    *writer = (psd_part_writer){
        .header = {PART_MAGIC, PSD_DISK_VERSION, part->first, part->end, part->id, part->seal,
                   .parent = parent ? parent->id : 0, .parent_seal = parent ? parent->seal : 0},
        .activity = part->seal ? "merging" : "saving",
        .lock = PTHREAD_MUTEX_INITIALIZER,
    };
    PSD_TRY(psd_file_create(&writer->file, folder, name));
    writer->spool = (psd_spool){.fd = writer->file.fd, .offset = sizeof writer->header};
    return 0;
}

static int append(psd_part_writer *writer, const void *bytes, size_t count)
{
    return psd_file_written(&writer->file, psd_spool_write(&writer->spool, bytes, count));
}

int psd_part_add(psd_part_writer *writer, const PsdTable *table, uint32_t partition,
                 psd_tally tally, const uint8_t *entries, size_t bytes)
{
    psd_section section = {table->id, partition, table->lineage,
                           psd_row_bytes(psd_table_layout(table)), .tally = tally};
    for (size_t done = 0; done < bytes; done += section_bytes(&section)) {
        section.entries =
            PSD_MIN(bytes - done, SECTION_BYTES) / (PSD_KEY_BYTES + section.row_bytes);
        section.checksum = psd_checksum(entries + done, section_bytes(&section));
        pthread_mutex_lock(&writer->lock);
        section.offset = writer->spool.offset;
        int rc = psd_buffer_append(&writer->directory, &section, sizeof section);
        if (rc == 0)
            rc = append(writer, entries + done, section_bytes(&section));
        pthread_mutex_unlock(&writer->lock);
        PSD_TRY(rc);
        PSD_TRY(
            psd_folder_progress(writer->file.folder, writer->activity, section_bytes(&section)));
    }
    return 0;
}

int psd_part_finish(psd_part_writer *writer, PsdPart *part)
{
    psd_part_header *header = &writer->header;
    const psd_buffer *directory = &writer->directory;
    if (directory->size)
        qsort(directory->data, directory->size / sizeof(psd_section), sizeof(psd_section),
              compare_sections);
    header->directory_offset = writer->spool.offset;
    header->directory_checksum = psd_checksum(directory->data, directory->size);
    if (!header->seal)
        header->seal = header_checksum(header) | 1;
    header->checksum = header_checksum(header);
    PSD_TRY(append(writer, directory->data, directory->size));
    PSD_TRY(psd_file_written(&writer->file, psd_spool_finish(&writer->spool)));
    PSD_TRY(
        psd_file_written(&writer->file, psd_write_at(writer->file.fd, header, sizeof *header, 0)));
    part->seal = header->seal;
    part->bytes = writer->spool.offset;
    return 0;
}

void psd_part_end(psd_part_writer *writer)
{
    psd_spool_free(&writer->spool);
    psd_file_close(&writer->file);
    psd_buffer_free(&writer->directory);
}

/* ---- Reading ---- */

static int open_part(part_file *file, const psd_folder *folder, const PsdPart *part)
{
    char name[PSD_FILE_NAME_BYTES];
    psd_part_header *header = &file->header;
    psd_part_name(part, name);
    PSD_TRY(psd_file_open(&file->file, folder, name));
    PSD_TRY(psd_file_read(&file->file, 0, header, sizeof *header));
    if (memcmp(header->magic, PART_MAGIC, sizeof header->magic) ||
        header->version != PSD_DISK_VERSION)
        return psd_file_damaged(&file->file, "it is not a part that this version of psd can read");
    if (header->checksum != header_checksum(header))
        return psd_file_damaged(&file->file, "the checksum of its header is wrong");
    if (header->id != part->id || header->first != part->first || header->end != part->end)
        return psd_file_damaged(&file->file, "it holds another part than its name says");
    return 0;
}

int psd_part_parent(const psd_folder *folder, const PsdPart *part, uint64_t *parent)
{
    part_file file = {0};
    int rc = open_part(&file, folder, part);
    psd_file_close(&file.file);
    *parent = file.header.parent;
    return rc;
}

static bool section_fits(const psd_part_header *header, const psd_section *section)
{
    return section->partition >= header->first && section->partition < header->end &&
           section->row_bytes > sizeof(psd_row_tail) && section->row_bytes % sizeof(float) == 0 &&
           section->row_bytes <= SECTION_BYTES && section_bytes(section) <= SECTION_BYTES &&
           section->offset <= header->directory_offset &&
           section_bytes(section) <= header->directory_offset - section->offset;
}

static int read_directory(part_file *file)
{
    const psd_part_header *header = &file->header;
    uint64_t bytes = file->file.size - header->directory_offset;
    if (header->directory_offset > file->file.size || bytes % sizeof(psd_section))
        return psd_file_damaged(&file->file, "its length is wrong");
    file->sections = malloc(bytes + 1);
    if (!file->sections)
        return psd_no_memory();
    PSD_TRY(psd_file_read(&file->file, header->directory_offset, file->sections, bytes));
    if (psd_checksum(file->sections, bytes) != header->directory_checksum)
        return psd_file_damaged(&file->file, "the checksum of its directory is wrong");
    file->count = bytes / sizeof(psd_section);
    for (const psd_section *s = file->sections; s < file->sections + file->count; s++)
        if (!section_fits(header, s) || (s > file->sections && compare_sections(s - 1, s) >= 0))
            return psd_file_damaged(&file->file, "its directory makes no sense");
    return 0;
}

static int open_chain(psd_image *image, const psd_folder *folder, PsdPart part)
{
    for (size_t depth = 1;; depth++) {
        part_file *files = realloc(image->files, (image->count + 1) * sizeof *files);
        if (!files)
            return psd_no_memory();
        image->files = files;
        part_file *file = memset(&files[image->count++], 0, sizeof *file);
        int rc = open_part(file, folder, &part);
        if (rc == PSD_ENOTFOUND)
            return psd_fail(PSD_ECORRUPT, "a part is missing: %s", psd_last_error());
        PSD_TRY(rc);
        if (file->header.seal != part.seal)
            return psd_file_damaged(&file->file, "it is not the part that was committed");
        PSD_TRY(read_directory(file));
        if (!file->header.parent)
            return 0;
        if (depth == PSD_MAX_CHAIN)
            return psd_file_damaged(&file->file, "its chain has no end");
        part.id = file->header.parent;
        part.seal = file->header.parent_seal;
    }
}

int psd_image_open(const psd_folder *folder, const PsdCommit *commit, uint32_t first, uint32_t end,
                   psd_image **out)
{
    psd_image *image = malloc(sizeof *image);
    if (!image)
        return psd_no_memory();
    *image = (psd_image){.first = first, .end = end};
    for (size_t i = 0; i < commit->n_parts; i++) {
        const PsdPart *part = commit->parts[i];
        int rc = part->first < end && first < part->end ? open_chain(image, folder, *part) : 0;
        if (rc < 0) {
            psd_image_close(image);
            return rc;
        }
    }
    *out = image;
    return 0;
}

void psd_image_close(psd_image *image)
{
    if (!image)
        return;
    for (size_t i = 0; i < image->count; i++) {
        psd_file_close(&image->files[i].file);
        free(image->files[i].sections);
    }
    free(image->files);
    free(image);
}

/* The number of sections before those of this table and partition. */
static size_t sections_before(const part_file *file, uint64_t table, uint32_t partition)
{
    size_t low = 0;
    for (size_t high = file->count; low < high;) {
        size_t middle = low + (high - low) / 2;
        const psd_section *s = &file->sections[middle];
        if (s->table < table || (s->table == table && s->partition < partition))
            low = middle + 1;
        else
            high = middle;
    }
    return low;
}

static int read_section(const part_file *file, const psd_section *section, const char *activity,
                        psd_buffer *entries)
{
    PSD_TRY(psd_buffer_reset(entries, section_bytes(section)));
    PSD_TRY(psd_file_read(&file->file, section->offset, entries->data, entries->size));
    if (psd_checksum(entries->data, entries->size) != section->checksum)
        return psd_file_damaged(&file->file, "the checksum of some rows is wrong");
    for (size_t at = 0; at < entries->size; at += PSD_KEY_BYTES + section->row_bytes)
        if (psd_hash_partition(psd_key_hash(psd_key_at(entries->data + at))) != section->partition)
            return psd_file_damaged(&file->file, "a row is in the wrong partition");
    return psd_folder_progress(file->file.folder, activity, entries->size);
}

/* Visits a section's entries one by one, with their weights and the table's fresh state. */
static int visit_converted(const PsdTable *table, const psd_section *section,
                           const uint8_t *entries, psd_entry_visitor *visit, void *context)
{
    psd_table_spec spec;
    PSD_TRY(psd_table_get_spec(table, &spec));
    psd_layout layout = psd_table_layout(table);
    uint8_t *entry = malloc(PSD_KEY_BYTES + psd_row_bytes(layout));
    if (!entry)
        return psd_no_memory();
    float *record = (float *)(entry + PSD_KEY_BYTES);
    int rc = 0;
    for (uint32_t i = 0; i < section->entries && rc == 0; i++) {
        const float *old = (const float *)(entries + PSD_KEY_BYTES);
        memcpy(entry, entries, PSD_KEY_BYTES + layout.width * sizeof(float));
        for (uint32_t column = layout.width; column < psd_row_floats(layout); column++)
            record[column] = (float)spec.optimizer.initial_accumulator;
        /* A CTR row's state also describes its weights, and only the two sums start again. */
        for (uint32_t k = 0; spec.optimizer.kind == PSD_CTR && k < PSD_CTR_STATE_WIDTH; k++)
            if (k != PSD_CTR_SCALAR_G2SUM && k != PSD_CTR_VECTOR_G2SUM)
                record[layout.width + k] = old[layout.width + k];
        entries += PSD_KEY_BYTES + section->row_bytes;
        memcpy(psd_row_tail_of(layout, record), entries - sizeof(psd_row_tail),
               sizeof(psd_row_tail));
        rc = visit(context, entry, 1);
    }
    free(entry);
    return rc;
}

static bool layout_fits(const psd_section *section, const PsdTable *table)
{
    if (section->lineage == table->lineage || table->optimizer == PSD_CTR)
        return section->row_bytes == psd_row_bytes(psd_table_layout(table));
    return section->row_bytes >= table->width * sizeof(float) + sizeof(psd_row_tail);
}

int psd_image_read(const psd_image *image, const PsdTable *table, uint32_t partition,
                   const char *activity, psd_entry_visitor *visit, void *context)
{
    psd_buffer entries = {0};
    int rc = 0;
    for (size_t i = image->count; i-- && rc == 0;) {
        const part_file *file = &image->files[i];
        size_t end = sections_before(file, table->id, partition + 1);
        for (size_t k = sections_before(file, table->id, partition); k < end && rc == 0; k++) {
            const psd_section *section = &file->sections[k];
            rc = layout_fits(section, table)
                     ? read_section(file, section, activity, &entries)
                     : psd_file_damaged(&file->file, "its rows do not fit their table");
            if (rc == 0)
                rc = section->lineage == table->lineage
                         ? visit(context, entries.data, section->entries)
                         : visit_converted(table, section, entries.data, visit, context);
        }
    }
    psd_buffer_free(&entries);
    return rc;
}

psd_tally psd_image_tally(const psd_image *image, const PsdTable *table, uint32_t partition)
{
    for (size_t i = 0; i < image->count; i++) {
        const part_file *file = &image->files[i];
        size_t end = sections_before(file, table->id, partition + 1);
        const psd_section *last = end ? &file->sections[end - 1] : NULL;
        if (last && last->table == table->id && last->partition == partition)
            return last->tally;
    }
    return (psd_tally){0};
}

static int compare_offsets(const void *left, const void *right)
{
    uint64_t a = ((const psd_section *)left)->offset;
    uint64_t b = ((const psd_section *)right)->offset;
    return (a > b) - (a < b);
}

/* In the order of the file, so that the system reads ahead. */
static int verify_file(const psd_image *image, const part_file *file, bool will_load,
                       psd_buffer *entries, uint64_t *bytes)
{
    psd_buffer sections = {0};
    uint64_t forgotten = 0;
    int rc = psd_buffer_append(&sections, file->sections, file->count * sizeof(psd_section));
    if (sections.size)
        qsort(sections.data, file->count, sizeof(psd_section), compare_offsets);
    for (size_t i = 0; i < file->count && rc == 0; i++) {
        const psd_section *s = (const psd_section *)sections.data + i;
        if (s->partition >= image->first && s->partition < image->end) {
            rc = read_section(file, s, "verifying", entries);
            *bytes += entries->size;
        }
        if (!will_load && s->offset > forgotten + SECTION_BYTES) {
            forgotten = s->offset;
            (void)posix_fadvise(file->file.fd, 0, (off_t)forgotten, POSIX_FADV_DONTNEED);
        }
    }
    psd_buffer_free(&sections);
    return rc;
}

int psd_image_verify(const psd_image *image, bool will_load, uint64_t *bytes)
{
    psd_buffer entries = {0};
    int rc = 0;
    for (size_t i = 0; i < image->count && rc == 0; i++)
        rc = verify_file(image, &image->files[i], will_load, &entries, bytes);
    psd_buffer_free(&entries);
    return rc;
}

psd_chain_shape psd_image_shape(const psd_image *image, const PsdCommit *commit)
{
    psd_chain_shape shape = {.depth = image->count, .extensible = image->count > 0};
    for (size_t i = 0; i < image->count; i++) {
        const part_file *file = &image->files[i];
        *(file->header.parent ? &shape.increment_bytes : &shape.base_bytes) += file->file.size;
        shape.extensible &= file->header.first == image->first && file->header.end == image->end;
        size_t listed = 0;
        for (size_t t = 0; t < commit->n_tables; t++) {
            const PsdTable *table = commit->tables[t];
            size_t at = sections_before(file, table->id, 0);
            size_t end = sections_before(file, table->id, PSD_PARTITIONS);
            shape.extensible &= at == end || file->sections[at].lineage == table->lineage;
            listed += end - at;
        }
        shape.unlisted |= listed < file->count;
    }
    return shape;
}
