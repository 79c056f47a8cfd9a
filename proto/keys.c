/* A key file has lines of "psd-key-1 ROLE SECRET", with the secret's 32 bytes in hex.
 * Blank lines and lines that begin with # are skipped. */
#include "proto/keys.h"

#include <errno.h>
#include <openssl/rand.h>
#include <openssl/sha.h>
#include <openssl/ssl.h>
#include <pthread.h>
#include <strings.h>

#include "proto/address.h"
#include "proto/buffer.h"

#define KEY_TAG "psd-key-1"
#define SECRET_BYTES 32
#define MAX_FILE_LINES 4096

typedef struct shared_key {
    psd_role role;
    psd_key_name name;
    uint8_t secret[SECRET_BYTES];
} shared_key;

struct psd_keyring {
    SSL_CTX *context;
    pthread_mutex_t lock;
    psd_buffer keys;
};

const char *psd_role_name(psd_role role)
{
    static const char *const names[] = {"none", "read-only", "read-write", "admin"};
    return names[role];
}

int psd_key_generate(psd_role role, char line[PSD_KEY_LINE_BYTES])
{
    uint8_t secret[SECRET_BYTES];
    char hex[2 * SECRET_BYTES + 1];
    if (role < PSD_ROLE_READ || role > PSD_ROLE_ADMIN)
        return psd_fail(PSD_EINVAL, "%d is not a role", (int)role);
    if (RAND_priv_bytes(secret, sizeof secret) != 1)
        return psd_fail(PSD_EIO, "cannot get random bytes for a key");
    OPENSSL_buf2hexstr_ex(hex, sizeof hex, NULL, secret, sizeof secret, 0);
    (void)snprintf(line, PSD_KEY_LINE_BYTES, KEY_TAG " %s %s\n", psd_role_name(role), hex);
    return 0;
}

/* 1 for a key, 0 for a line to skip, and -1 for anything else. */
static int parse_line(char *line, shared_key *key)
{
    const char *const spaces = " \t\r\n";
    char *rest;
    const char *tag = strtok_r(line + (strncmp(line, "\xef\xbb\xbf", 3) ? 0 : 3), spaces, &rest);
    if (!tag || *tag == '#')
        return 0;
    const char *role = strtok_r(NULL, spaces, &rest);
    const char *hex = strtok_r(NULL, spaces, &rest);
    size_t bytes;
    if (strcasecmp(tag, KEY_TAG) || !hex ||
        !OPENSSL_hexstr2buf_ex(key->secret, SECRET_BYTES, &bytes, hex, 0) || bytes != SECRET_BYTES)
        return -1;
    uint8_t digest[SHA256_DIGEST_LENGTH];
    memcpy(&key->name, SHA256(key->secret, SECRET_BYTES, digest), sizeof key->name);
    for (key->role = PSD_ROLE_READ; key->role <= PSD_ROLE_ADMIN; key->role++)
        if (strcasecmp(role, psd_role_name(key->role)) == 0)
            return 1;
    return -1;
}

static int read_file(const char *path, psd_buffer *keys)
{
    FILE *file = fopen(path, "re");
    if (!file)
        return psd_fail(PSD_EINVAL, "cannot read the key file %s: %s", path, strerror(errno));
    char line[1024];
    shared_key key;
    size_t before = keys->size;
    int rc = 0;
    for (unsigned number = 1; rc == 0 && fgets(line, sizeof line, file); number++) {
        int found = number <= MAX_FILE_LINES ? parse_line(line, &key) : -1;
        if (found < 0)
            rc = psd_fail(PSD_EINVAL, "%s:%u: not a key from `psctl keygen`", path, number);
        else if (found)
            rc = psd_buffer_append(keys, &key, sizeof key);
    }
    (void)fclose(file);
    if (rc == 0 && keys->size == before)
        rc = psd_fail(PSD_EINVAL, "%s holds no key; make one with `psctl keygen`", path);
    return rc;
}

int psd_keyring_reload(psd_keyring *ring, const char *files)
{
    psd_words paths;
    psd_buffer keys = {0};
    PSD_TRY(psd_words_split(files, &paths));
    int rc = paths.count ? 0 : psd_fail(PSD_EINVAL, "key_file names no file");
    for (size_t i = 0; i < paths.count && rc == 0; i++)
        rc = read_file(paths.items[i], &keys);
    free(paths.items);
    if (rc == 0) {
        pthread_mutex_lock(&ring->lock);
        psd_buffer old = ring->keys;
        ring->keys = keys;
        keys = old;
        pthread_mutex_unlock(&ring->lock);
    }
    psd_buffer_free(&keys);
    return rc;
}

/* Without a name, finds the first. */
static bool find(psd_keyring *ring, const void *name, shared_key *found)
{
    bool match = false;
    pthread_mutex_lock(&ring->lock);
    for (size_t at = 0; at < ring->keys.size && !match; at += sizeof *found) {
        memcpy(found, ring->keys.data + at, sizeof *found);
        match = !name || memcmp(name, &found->name, sizeof found->name) == 0;
    }
    pthread_mutex_unlock(&ring->lock);
    return match;
}

psd_role psd_keyring_role(psd_keyring *ring, const psd_key_name *name)
{
    shared_key key;
    return find(ring, name, &key) ? key.role : PSD_ROLE_NONE;
}

static int make_session(SSL *tls, const shared_key *key, SSL_SESSION **out)
{
    static const uint8_t aes_128_gcm_sha256[] = {0x13, 0x01};
    SSL_SESSION *session = SSL_SESSION_new();
    if (!session || !SSL_SESSION_set1_master_key(session, key->secret, SECRET_BYTES) ||
        !SSL_SESSION_set_cipher(session, SSL_CIPHER_find(tls, aes_128_gcm_sha256)) ||
        !SSL_SESSION_set_protocol_version(session, TLS1_3_VERSION)) {
        SSL_SESSION_free(session);
        return 0;
    }
    *out = session;
    return 1;
}

static int offer_key(SSL *tls, const EVP_MD *digest, const unsigned char **name, size_t *bytes,
                     SSL_SESSION **session)
{
    (void)digest;
    const psd_keyring *ring = SSL_CTX_get_app_data(SSL_get_SSL_CTX(tls));
    const shared_key *key = (const shared_key *)ring->keys.data;
    *name = key->name.bytes;
    *bytes = sizeof key->name;
    return make_session(tls, key, session);
}

static int accept_key(SSL *tls, const unsigned char *name, size_t bytes, SSL_SESSION **session)
{
    shared_key key;
    *session = NULL;
    if (bytes != sizeof key.name || !find(SSL_CTX_get_app_data(SSL_get_SSL_CTX(tls)), name, &key))
        return 1; /* with no certificate to fall back on, the handshake fails */
    *(psd_key_name *)SSL_get_app_data(tls) = key.name;
    return make_session(tls, &key, session);
}

int psd_keyring_open(const char *files, psd_keyring **out)
{
    psd_keyring *ring = calloc(1, sizeof *ring);
    if (!ring)
        return psd_no_memory();
    pthread_mutex_init(&ring->lock, NULL);
    int rc = psd_keyring_reload(ring, files);
    SSL_CTX *context = ring->context = rc == 0 ? SSL_CTX_new(TLS_method()) : NULL;
    if (rc == 0 && (!context || !SSL_CTX_set_min_proto_version(context, TLS1_3_VERSION) ||
                    !SSL_CTX_set_ciphersuites(context, "TLS_AES_128_GCM_SHA256") ||
                    !SSL_CTX_set_num_tickets(context, 0) || !SSL_CTX_set_app_data(context, ring)))
        rc = psd_fail(PSD_ENOMEM, "cannot set up TLS 1.3");
    if (rc < 0) {
        psd_keyring_close(ring);
        return rc;
    }
    SSL_CTX_set_mode(context, SSL_MODE_ENABLE_PARTIAL_WRITE);
    SSL_CTX_set_session_cache_mode(context, SSL_SESS_CACHE_OFF);
    *out = ring;
    return 0;
}

void psd_keyring_close(psd_keyring *ring)
{
    if (!ring)
        return;
    SSL_CTX_free(ring->context);
    pthread_mutex_destroy(&ring->lock);
    psd_buffer_free(&ring->keys);
    free(ring);
}

SSL *psd_keyring_session(psd_keyring *ring, psd_key_name *accepted)
{
    SSL *tls = SSL_new(ring->context);
    if (tls && accepted) {
        SSL_set_app_data(tls, accepted);
        SSL_set_psk_find_session_callback(tls, accept_key);
        SSL_set_accept_state(tls);
    } else if (tls) {
        /* There are no trust roots, so no certificate can stand in for the key. */
        SSL_set_verify(tls, SSL_VERIFY_PEER, NULL);
        SSL_set_psk_use_session_callback(tls, offer_key);
        SSL_set_connect_state(tls);
    }
    return tls;
}
