#include "proto/link.h"

#include <errno.h>
#include <openssl/err.h>
#include <openssl/ssl.h>
#include <sys/socket.h>

#include "proto/address.h"

#define MAGIC "PSD"
#define TLS_BUFFER_BYTES (256 << 10)

int psd_frame_begin(psd_buffer *head, uint32_t op, const void *header, size_t payload_bytes)
{
    psd_prefix prefix = {MAGIC, PSD_WIRE_VERSION, op, 0, (uint32_t)payload_bytes};
    PSD_TRY(psd_buffer_reset(head, sizeof prefix));
    if (header)
        PSD_TRY(psd_message_pack(header, head));
    if (head->size - sizeof prefix > PSD_MAX_HEADER_BYTES)
        return psd_fail(PSD_EINVAL, "a message of %zu bytes is over the limit of %u", head->size,
                        PSD_MAX_HEADER_BYTES);
    prefix.header_bytes = (uint32_t)(head->size - sizeof prefix);
    memcpy(head->data, &prefix, sizeof prefix);
    return psd_buffer_append(head, &(uint64_t){0}, psd_round_up(head->size, 8) - head->size);
}

int psd_link_secure(psd_link *link, psd_keyring *ring, psd_key_name *accepted)
{
    BIO *inner;
    SSL *tls = psd_keyring_session(ring, accepted);
    if (!tls || !BIO_new_bio_pair(&inner, TLS_BUFFER_BYTES, &link->wire, TLS_BUFFER_BYTES)) {
        SSL_free(tls);
        return psd_fail(PSD_ENOMEM, "no memory for a TLS session");
    }
    SSL_set_bio(tls, inner, inner);
    link->tls = tls;
    return 0;
}

void psd_link_close(psd_link *link)
{
    if (link->fd >= 0)
        psd_socket_close(link->fd);
    SSL_free(link->tls);
    BIO_free(link->wire);
    psd_buffer_free(&link->in);
    *link = (psd_link){.fd = -1};
}

/* Turns a socket call's result into bytes moved, zero for none yet, or a failure. */
static ssize_t outcome(psd_link *link, ssize_t moved)
{
    if (moved > 0) {
        link->moved += (uint64_t)moved;
        return moved;
    }
    if (moved < 0 && (errno == EAGAIN || errno == EINTR))
        return 0;
    return moved ? psd_fail(PSD_ENETWORK, "the connection was lost: %s", strerror(errno))
                 : psd_fail(PSD_ENETWORK, "the connection was closed");
}

/* Sends what the session has encrypted. 1 if all has gone. */
static ssize_t drain(psd_link *link)
{
    char *bytes;
    while (BIO_ctrl_pending(link->wire)) {
        int count = BIO_nread0(link->wire, &bytes);
        ssize_t sent = outcome(link, send(link->fd, bytes, (size_t)count, MSG_NOSIGNAL));
        if (sent <= 0)
            return sent;
        BIO_nread(link->wire, &bytes, (int)sent);
    }
    return 1;
}

static ssize_t feed(psd_link *link)
{
    char *room;
    int count = BIO_nwrite0(link->wire, &room);
    ssize_t got = count > 0 ? outcome(link, recv(link->fd, room, (size_t)count, 0)) : 0;
    if (got > 0)
        BIO_nwrite(link->wire, &room, (int)got);
    return got;
}

static ssize_t move_secretly(psd_link *link, void *bytes, size_t count, bool writing)
{
    for (;;) {
        size_t moved;
        bool established = SSL_is_init_finished(link->tls);
        ERR_clear_error();
        if (writing ? SSL_write_ex(link->tls, bytes, count, &moved)
                    : SSL_read_ex(link->tls, bytes, count, &moved))
            return (ssize_t)moved;
        int reason = SSL_get_error(link->tls, 0);
        ssize_t progress = drain(link);
        if (reason != SSL_ERROR_WANT_READ && reason != SSL_ERROR_WANT_WRITE) {
            ERR_clear_error();
            return established ? psd_fail(PSD_ENETWORK, "the TLS session broke")
                               : psd_fail(PSD_EDENIED, "the TLS handshake failed: the two ends "
                                                       "share no key, or one does not use TLS");
        }
        if (reason == SSL_ERROR_WANT_READ && progress >= 0)
            progress = feed(link);
        if (progress <= 0)
            return progress;
    }
}

void psd_link_send(psd_link *link, const psd_buffer *head, const void *payload, size_t bytes)
{
    link->out[0] = (struct iovec){head->data, head->size};
    link->out[1] = (struct iovec){(void *)payload, bytes};
}

int psd_link_flush(psd_link *link)
{
    struct iovec *out = link->out;
    while (out[0].iov_len || out[1].iov_len) {
        struct msghdr message = {.msg_iov = out, .msg_iovlen = 2};
        struct iovec *next = out[0].iov_len ? &out[0] : &out[1];
        ssize_t sent = link->tls ? move_secretly(link, next->iov_base, next->iov_len, true)
                                 : outcome(link, sendmsg(link->fd, &message, MSG_NOSIGNAL));
        if (sent <= 0)
            return (int)sent;
        for (size_t left = (size_t)sent; left; next++) {
            size_t taken = PSD_MIN(left, next->iov_len);
            next->iov_base = (char *)next->iov_base + taken;
            next->iov_len -= taken;
            left -= taken;
        }
    }
    return link->tls ? (int)drain(link) : 1;
}

/* Fills `bytes`, which are those of the frame from `start` to `end`. */
static int fill(psd_link *link, void *bytes, size_t start, size_t end)
{
    while (link->received < end) {
        char *next = (char *)bytes + (link->received - start);
        size_t count = end - link->received;
        ssize_t got = link->tls ? move_secretly(link, next, count, false)
                                : outcome(link, recv(link->fd, next, count, 0));
        if (got <= 0)
            return (int)got;
        link->received += (size_t)got;
    }
    return 1;
}

static int check_prefix(const psd_prefix *prefix)
{
    if (memcmp(prefix->magic, MAGIC, sizeof prefix->magic))
        return psd_fail(PSD_EPROTOCOL, "the peer does not speak psd's protocol");
    if (prefix->version != PSD_WIRE_VERSION)
        return psd_fail(PSD_EPROTOCOL, "the two ends speak versions %d and %d of the protocol",
                        prefix->version, PSD_WIRE_VERSION);
    if (prefix->header_bytes > PSD_MAX_HEADER_BYTES || prefix->payload_bytes > PSD_MAX_STATE_BYTES)
        return psd_fail(PSD_EPROTOCOL, "a frame is over the size limit");
    return 0;
}

int psd_link_receive(psd_link *link, int (*admit)(void *, const psd_prefix *), void *context,
                     psd_frame *frame)
{
    const psd_prefix *prefix = &link->prefix;
    bool starting = link->received < sizeof *prefix;
    if (starting && link->in.capacity > PSD_MAX_PAYLOAD_BYTES / 2)
        psd_buffer_free(&link->in);
    int rc = fill(link, &link->prefix, 0, sizeof *prefix);
    if (rc <= 0)
        return rc;
    size_t payload_at = psd_round_up(prefix->header_bytes, 8);
    if (starting) {
        PSD_TRY(check_prefix(prefix));
        if (admit)
            PSD_TRY(admit(context, prefix));
        PSD_TRY(psd_buffer_reset(&link->in, payload_at + prefix->payload_bytes));
    }
    rc = fill(link, link->in.data, sizeof *prefix, sizeof *prefix + link->in.size);
    if (rc <= 0)
        return rc;
    link->received = 0;
    *frame = (psd_frame){prefix->op, link->in.data, link->in.data + payload_at,
                         prefix->header_bytes, prefix->payload_bytes};
    return 1;
}

bool psd_link_wants_to_write(const psd_link *link)
{
    if (link->tls && BIO_ctrl_pending(link->wire))
        return true;
    bool queued = link->out[0].iov_len || link->out[1].iov_len;
    return queued && (!link->tls || SSL_is_init_finished(link->tls));
}
