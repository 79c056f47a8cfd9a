/* address.h: "unix:PATH" and "HOST:PORT", and the sockets behind them. All are non-blocking. */
#ifndef PSD_PROTO_ADDRESS_H
#define PSD_PROTO_ADDRESS_H

#include <stdbool.h>
#include <stddef.h>

typedef struct psd_words {
    size_t count;
    char **items;
} psd_words;

/* Splits at commas, trims spaces, and leaves out empty items. One free(items) frees them. */
int psd_words_split(const char *list, psd_words *words);

/* The path of a Unix address, or NULL. */
const char *psd_address_path(const char *address);
int psd_address_check(const char *address);

/* `wait` returns once the socket is writable, or fails. */
int psd_address_connect(const char *address, int (*wait)(void *context, int fd), void *context,
                        int *fd);

/* Replaces a Unix socket that nobody listens on. `bound` is the address with its chosen port, and
 * is the caller's to free. */
int psd_address_listen(const char *address, int *fd, char **bound);

/* Sets the options of a new connection. */
void psd_socket_tune(int fd, bool tcp);

/* Ends the connection, even if a forked child holds a copy of it. */
void psd_socket_close(int fd);

#endif
