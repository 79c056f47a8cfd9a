/* relay.h: stands between clients and a rig's server, and cuts their connections at random. */
#ifndef PSD_TESTS_SERVER_RELAY_H
#define PSD_TESTS_SERVER_RELAY_H

#include "tests/server/harness.h"

typedef struct relay relay;

/* Each direction of a connection lasts up to `most_bytes`. Clients use `address`. */
relay *relay_open(const node *server, size_t most_bytes, support_path address);

/* All its clients must have closed. Returns the number of cuts. */
unsigned relay_close(relay *r);

#endif
