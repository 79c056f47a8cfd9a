/* keys.h: shared keys, and the TLS 1.3 sessions that they open. */
#ifndef PSD_PROTO_KEYS_H
#define PSD_PROTO_KEYS_H

#include <stdbool.h>
#include <stdint.h>

typedef enum psd_role {
    PSD_ROLE_NONE,
    PSD_ROLE_READ,  /* read rows, and list anything */
    PSD_ROLE_WRITE, /* also train, load, change tables, fork, and manage its own job */
    PSD_ROLE_ADMIN, /* also shrink, drop jobs, and restore or drop any checkpoint */
} psd_role;

const char *psd_role_name(psd_role role);

typedef struct psd_key_name {
    uint8_t bytes[16];
} psd_key_name;

#define PSD_KEY_LINE_BYTES 96

/* Makes a new key, as a line of a key file. */
int psd_key_generate(psd_role role, char line[PSD_KEY_LINE_BYTES]);

/* Thread-safe. A server accepts all of its keys, and a client offers its first. */
typedef struct psd_keyring psd_keyring;

/* `files` are separated by commas. */
int psd_keyring_open(const char *files, psd_keyring **ring);
int psd_keyring_reload(psd_keyring *ring, const char *files);
void psd_keyring_close(psd_keyring *ring);

/* PSD_ROLE_NONE if the ring has no such key. */
psd_role psd_keyring_role(psd_keyring *ring, const psd_key_name *name);

/* A server's session fills `accepted` during the handshake. For a client's it is NULL. */
struct ssl_st *psd_keyring_session(psd_keyring *ring, psd_key_name *accepted);

#endif
