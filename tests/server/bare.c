#include "tests/server/bare.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/socket.h>
#include <unistd.h>

#define FIXED_CLOCK (UINT64_C(7) << 60)

static void must(bool condition)
{
    if (!condition) {
        fprintf(stderr, "cannot set up: %s\n", psd_last_error());
        abort();
    }
}

void bare_open(bare_server *bare)
{
    *bare = (bare_server){0};
    must(support_folder_create(bare->folder));
    psd_server_options options = {.data_dir = bare->folder, .threads = 1, .max_memory = 64 << 20};
    must(psd_server_open(&options, &bare->server) == 0);
    must(psd_server_form(bare->server, &(uint64_t){bare->server->identity->server}, 1) == 0);
    bare->server->clock = FIXED_CLOCK;
    bare->session = (psd_session){.server = bare->server, .connection = 1, .role = PSD_ROLE_ADMIN};
}

void bare_close(bare_server *bare)
{
    psd_message_free(bare->reply);
    psd_session_end(&bare->session);
    must(psd_server_stop(bare->server) == 0);
    support_folder_remove(bare->folder);
}

void bare_feed(bare_server *bare, const uint8_t *bytes, size_t size)
{
    int ends[2];
    must(socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0, ends) == 0);
    must(write(ends[0], bytes, size) >= 0);
    psd_link link = {.fd = ends[1]};
    psd_session *session = &bare->session;
    psd_frame frame;
    while (psd_link_receive(&link, psd_session_admit, session, &frame) > 0) {
        int rc = psd_session_serve(session, &frame, false);
        if (rc == PSD_WOULD_BLOCK)
            rc = psd_session_serve(session, &frame, true);
        if (rc < 0)
            break;
        psd_prefix prefix;
        memcpy(&prefix, session->head.data, sizeof prefix);
        psd_message_free(bare->reply);
        must(prefix.payload_bytes == session->payload.size);
        must(psd_message_unpack(&psd_reply__descriptor, session->head.data + sizeof prefix,
                                prefix.header_bytes, &bare->reply) == 0);
    }
    psd_link_close(&link);
    close(ends[0]);
}

void read_whole(const char *path, psd_buffer *bytes)
{
    char piece[4096];
    FILE *file = fopen(path, "rb");
    must(file);
    for (size_t got; (got = fread(piece, 1, sizeof piece, file));)
        must(psd_buffer_append(bytes, piece, got) == 0);
    fclose(file);
}

void write_whole(const char *path, const void *bytes, size_t size)
{
    FILE *file = fopen(path, "wb");
    must(file && (!size || fwrite(bytes, 1, size, file) == size) && fclose(file) == 0);
}

void bundle_add(psd_buffer *bundle, const char *path)
{
    uint32_t length = 0;
    size_t at = bundle->size;
    must(psd_buffer_append(bundle, &length, sizeof length) == 0);
    read_whole(path, bundle);
    length = (uint32_t)(bundle->size - at - sizeof length);
    memcpy(bundle->data + at, &length, sizeof length);
}

static void name_part(psd_buffer *file, bool mend, char name[PSD_FILE_NAME_BYTES])
{
    psd_part_header *header = (psd_part_header *)file->data;
    psd_part_name(&(PsdPart){.id = header->id, .first = header->first, .end = header->end}, name);
    size_t directory = PSD_MIN(header->directory_offset, file->size);
    if (!mend)
        return;
    for (size_t at = directory; at + sizeof(psd_section) <= file->size; at += sizeof(psd_section)) {
        psd_section section;
        memcpy(&section, file->data + at, sizeof section);
        size_t offset = PSD_MIN(section.offset, file->size);
        size_t bytes = section.entries * (PSD_KEY_BYTES + section.row_bytes);
        section.checksum = psd_checksum(file->data + offset, PSD_MIN(bytes, file->size - offset));
        memcpy(file->data + at, &section, sizeof section);
    }
    header->directory_checksum = psd_checksum(file->data + directory, file->size - directory);
    header->checksum = psd_checksum(header, offsetof(psd_part_header, checksum));
}

/* A record's header is five words: magic and version, two lengths, and two checksums. */
static void name_record(psd_buffer *file, bool mend, char name[PSD_FILE_NAME_BYTES])
{
    uint64_t *words = (uint64_t *)file->data;
    const uint8_t *message = (const uint8_t *)(words + 5);
    size_t rest = file->size - 5 * sizeof *words;
    size_t message_bytes = PSD_MIN(words[1], rest);
    if (mend) {
        words[2] = rest - message_bytes;
        words[3] = psd_checksum(message, message_bytes);
        words[4] = psd_checksum(message + message_bytes, words[2]);
    }
    PsdCommit *commit = NULL;
    psd_message_unpack(&psd_commit__descriptor, message, message_bytes, &commit);
    snprintf(name, PSD_FILE_NAME_BYTES, "%016" PRIx64 "-%016" PRIx64 ".commit",
             commit ? commit->id : 0, commit ? commit->job_hash : 0);
    psd_message_free(commit);
}

void bundle_unpack(const uint8_t *bytes, size_t size, bool mend, const char *folder)
{
    psd_buffer file = {0};
    for (size_t at = 0; at + sizeof(uint32_t) <= size; at += file.size) {
        uint32_t length;
        char name[PSD_FILE_NAME_BYTES];
        support_path path;
        memcpy(&length, bytes + at, sizeof length);
        at += sizeof length;
        file.size = 0;
        must(psd_buffer_append(&file, bytes + at, PSD_MIN(length, size - at)) == 0);
        if (file.size < sizeof(psd_part_header))
            continue;
        (file.data[3] == 'P' ? name_part : name_record)(&file, mend, name);
        write_whole(support_format(path, "%s/%s", folder, name), file.data, file.size);
    }
    psd_buffer_free(&file);
}
