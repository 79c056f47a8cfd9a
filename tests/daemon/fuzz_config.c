/* fuzz_config.c: a file is refused with its line, or gives settings within their bounds that read
 * back as they print. */
#include <stdlib.h>
#include <string.h>

#include "psd.h"
#include "server/daemon/config.h"
#include "tests/fuzz/fuzz.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    static daemon_config config;
    static daemon_config again;
    FILE *file = size ? fmemopen((void *)data, size, "r") : NULL;
    if (!file)
        return 0;
    config_init(&config);
    int rc = config_read(&config, file, "input");
    fclose(file);
    if (rc < 0 && strncmp(psd_last_error(), "input:", strlen("input:")))
        abort();
    config_init(&again);
    for (const config_option *o = config_options; !rc && o < config_options + CONFIG_OPTIONS; o++) {
        psd_word word;
        const char *value = config_value(&config, o, &word);
        if (*value && (config_set(&again, o, value, 1) < 0 || !config_same(&config, &again, o)))
            abort();
    }
    return 0;
}
