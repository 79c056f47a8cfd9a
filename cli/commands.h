/* commands.h: the table of commands, which drives parsing, help and completion. */
#ifndef PSD_CLI_COMMANDS_H
#define PSD_CLI_COMMANDS_H

#include "cli/request.h"

typedef struct command {
    const char *name; /* one word, or two */
    command_function *run;
    const char *arguments; /* [OPTIONAL] and REPEATED... say how many it takes */
    uint64_t options;
    const char *summary, *detail;
} command;

/* Ends with a NULL name. */
extern const command commands[];

/* The command that the words start with, and how many of them name it; or NULL. */
const command *command_find(char **words, int count, int *used);

bool command_takes(const command *c, option_id option);

/* Prints the words that could come next after the request's arguments, one to a line, or else the
 * values of `pending`, an option that is not OPTION_COUNT. Nothing means a file's name. */
void print_completions(const request *r, option_id pending, bool flags);

#endif
