/* Any bytes on a connection: each request gets a well-formed reply or ends the connection, and the
 * server can still stop cleanly. */
#include "tests/fuzz/fuzz.h"
#include "tests/server/bare.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    bare_server bare;
    bare_open(&bare);
    bare_feed(&bare, data, size);
    bare_close(&bare);
    return 0;
}
