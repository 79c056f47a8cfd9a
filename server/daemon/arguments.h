/* arguments.h: the command line, and the texts that the option table generates. */
#ifndef PSD_DAEMON_ARGUMENTS_H
#define PSD_DAEMON_ARGUMENTS_H

#include "server/daemon/config.h"

#define EXIT_BAD_CONFIG 2 /* the units do not restart after this one */

typedef struct daemon_arguments {
    const char *config_path;
    bool check_only;
    daemon_config flags;
} daemon_arguments;

/* Exits after an error, and after a flag that only prints. */
void arguments_parse(int argc, char **argv, daemon_arguments *arguments);

/* The file, if any, with the flags over it. */
int arguments_resolve(const daemon_arguments *arguments, daemon_config *config);

void config_print(const daemon_config *config);

#endif
