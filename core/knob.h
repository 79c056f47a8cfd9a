#include <stdlib.h>
#include <string.h>
static inline unsigned knob(const char *name, unsigned value)
{
    const char *k = getenv("K");
    k = k ? strstr(k, name) : k;
    return k ? (unsigned)atoi(k + strlen(name)) : value;
}
#define KNOB(name, value) knob(#name "=", value)
