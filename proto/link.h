/* link.h: frames over a non-blocking socket, with or without TLS. One thread uses it at a time.
 *
 * A frame is a psd_prefix, a protobuf header, zeros up to a multiple of 8 bytes, and a payload.
 * A lost connection is PSD_ENETWORK, and a failed handshake PSD_EDENIED. */
#ifndef PSD_PROTO_LINK_H
#define PSD_PROTO_LINK_H

#include <sys/uio.h>

#include "proto/keys.h"
#include "proto/message.h"

#define PSD_WIRE_VERSION 1
#define PSD_MAX_HEADER_BYTES (4U << 20)
#define PSD_MAX_PAYLOAD_BYTES (16U << 20) /* but PSD_MAX_STATE_BYTES for the trainers' states */

typedef struct psd_prefix {
    char magic[3];
    uint8_t version;
    uint32_t op, header_bytes, payload_bytes;
} psd_prefix;

typedef struct psd_frame {
    uint32_t op;
    const uint8_t *header, *payload;
    size_t header_bytes, payload_bytes;
} psd_frame;

typedef struct psd_link {
    int fd; /* -1 when closed */
    struct ssl_st *tls;
    struct bio_st *wire; /* the socket's side of the session */
    struct iovec out[2];
    psd_prefix prefix;
    psd_buffer in;
    size_t received; /* of this frame, with its prefix */
    uint64_t moved;  /* bytes in either direction, as a sign of life */
} psd_link;

/* Replaces `head` with all of a frame but its payload. `header` may be NULL. */
int psd_frame_begin(psd_buffer *head, uint32_t op, const void *header, size_t payload_bytes);

/* `accepted` is as for psd_keyring_session. */
int psd_link_secure(psd_link *link, psd_keyring *ring, psd_key_name *accepted);
void psd_link_close(psd_link *link);

/* Queues a frame, after the last has been flushed. Its bytes stay put until this one has. */
void psd_link_send(psd_link *link, const psd_buffer *head, const void *payload, size_t bytes);

/* These two return 1 when done, and 0 when the socket must be waited for. */
int psd_link_flush(psd_link *link);

/* `admit` may refuse a frame by its prefix, before any memory is spent on it. The frame lives until
 * the next call. */
int psd_link_receive(psd_link *link, int (*admit)(void *, const psd_prefix *), void *context,
                     psd_frame *frame);

/* Whether to wait for the socket to be writable, and not just readable. */
bool psd_link_wants_to_write(const psd_link *link);

#endif
