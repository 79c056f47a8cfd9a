/* bare.h: a server's insides, driven without a client: for the golden files and the fuzzers.
 * A call that cannot set up aborts. */
#ifndef PSD_TESTS_SERVER_BARE_H
#define PSD_TESTS_SERVER_BARE_H

#include "server/request.h"
#include "support/process.h"

/* A new cluster of one, whose ids do not depend on the time. */
typedef struct bare_server {
    support_path folder;
    psd_server *server;
    psd_session session;
    PsdReply *reply; /* the last */
} bare_server;

void bare_open(bare_server *bare);
void bare_close(bare_server *bare);

/* Serves a stream of frames as a connection would. */
void bare_feed(bare_server *bare, const uint8_t *bytes, size_t size);

/* A bundle is files one after another, each after its u32 length. */
void bundle_add(psd_buffer *bundle, const char *path);

/* Writes a bundle's commit records and parts under the names that they give themselves.
 * With `mend`, it first makes their checksums right. */
void bundle_unpack(const uint8_t *bytes, size_t size, bool mend, const char *folder);
void read_whole(const char *path, psd_buffer *bytes);
void write_whole(const char *path, const void *bytes, size_t size);

#endif
