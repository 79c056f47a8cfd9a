/* main.c: psctl's command line. Options may stand anywhere, before the command too. */
#include <argp.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>

#include "cli/commands.h"

#define EXIT_USAGE 2
#define FIRST_KEY 256 /* of options without a letter */
#define COMPLETION_TIMEOUT_MS 1000

static const struct argp_option flags[OPTION_COUNT + 1] = {
#define FLAG(name, flag, letter, argument, help)                                                   \
    {flag, (letter) ? (letter) : FIRST_KEY + OPT_##name, argument, 0,                              \
     help, OPT_##name < COMMON_OPTIONS ? 2 : 1},
    CLI_OPTIONS(FLAG)
#undef FLAG
};

static error_t parse_flag(int key, char *value, struct argp_state *state)
{
    request *r = state->input;
    if (key == ARGP_KEY_ARGS) {
        r->arguments = state->argv + state->next;
        r->argument_count = state->argc - state->next;
        return 0;
    }
    for (option_id option = 0; option < OPTION_COUNT; option++) {
        if (flags[option].key != key)
            continue;
        if (value && r->values[option] && option >= COMMON_OPTIONS)
            argp_failure(state, EXIT_USAGE, 0, "--%s is given twice", flags[option].name);
        r->values[option] = value ? value : "";
        r->given |= UINT64_C(1) << option;
        return 0;
    }
    return ARGP_ERR_UNKNOWN;
}

static int parse(int argc, char **argv, unsigned argp_flags, request *r)
{
    const struct argp parser = {.options = flags, .parser = parse_flag};
    argp_err_exit_status = EXIT_USAGE;
    (void)argp_parse(&parser, argc, argv, argp_flags | ARGP_NO_HELP, NULL, r);
    uint64_t timeout_ms = 0;
    PSD_TRY(option_quantity(r, OPT_TIMEOUT, PSD_UNIT_MS, 1, INT32_MAX, &timeout_ms));
    if (r->values[OPT_LIVE] && (r->values[OPT_CHECKPOINT] || r->values[OPT_SINCE]))
        return psd_fail(PSD_EINVAL, "--live goes with neither --checkpoint nor --since");
    r->options = (psd_options){
        .size = sizeof r->options,
        .servers = r->values[OPT_SERVERS] ? r->values[OPT_SERVERS] : getenv("PSD_SERVERS"),
        .job = r->values[OPT_JOB],
        .device = "cpu",
        .timeout_ms = (uint32_t)timeout_ms,
        .checkpoint = r->values[OPT_CHECKPOINT],
        .live = r->values[OPT_LIVE],
        .key_file = r->values[OPT_KEY_FILE],
        .interrupted = interruption_seen,
    };
    return 0;
}

static void print_help(const command *c)
{
    struct argp_option shown[OPTION_COUNT + 1] = {0};
    size_t count = 0;
    for (option_id option = 0; option < OPTION_COUNT; option++)
        if (command_takes(c, option))
            shown[count++] = flags[option];
    char name[64];
    char text[1024];
    (void)snprintf(name, sizeof name, "psctl%s%s", c ? " " : "", c ? c->name : "");
    (void)snprintf(text, sizeof text,
                   "%s.%s%s\n\nOptions:", c ? c->summary : "Administer psd servers",
                   c && c->detail ? "\n\n" : "", c && c->detail ? c->detail : "");
    const char *arguments = c ? c->arguments : "COMMAND [ARGUMENT...]";
    const struct argp help = {
        .options = shown, .args_doc = *arguments ? arguments : NULL, .doc = text};
    argp_help(&help, stdout, ARGP_HELP_SHORT_USAGE | ARGP_HELP_DOC | ARGP_HELP_LONG, name);
    if (c)
        return;
    puts("\nCommands:");
    for (c = commands; c->name; c++)
        printf("  %-20s%s\n", c->name, c->summary);
    puts("\n\"psctl COMMAND --help\" describes one. The exit status is 0 for success, 1 for\n"
         "a failure, and 2 for a command line that makes no sense.");
}

/* psctl --complete WORD...: the words after "psctl", of which the last is being typed. */
static void complete(int argc, char **argv)
{
    const char *previous = argv[argc - 2];
    option_id pending = 0;
    for (; pending < OPTION_COUNT; pending++) {
        const struct argp_option *flag = &flags[pending];
        if (flag->arg && *previous == '-' &&
            (previous[1] == '-' ? !strcmp(previous + 2, flag->name)
                                : previous[1] == flag->key && !previous[2]))
            break;
    }
    bool wants_flag = *argv[argc - 1] == '-';
    request r = {0};
    if (parse(argc - 1 - (pending != OPTION_COUNT), argv, ARGP_SILENT, &r) < 0)
        return;
    r.options.timeout_ms = COMPLETION_TIMEOUT_MS;
    r.options.live = !r.options.checkpoint;
    print_completions(&r, pending, wants_flag);
}

static int fail_unknown(const request *r)
{
    bool group = !strcmp(r->arguments[0], "checkpoint");
    if (group && r->argument_count == 1)
        return psd_fail(PSD_EINVAL, "checkpoint needs a second word; see psctl --help");
    char typed[64];
    (void)snprintf(typed, sizeof typed, "%s%s%s", r->arguments[0], group ? " " : "",
                   group ? r->arguments[1] : "");
    psd_nearest nearest = {.typed = typed};
    for (const command *c = commands; c->name; c++)
        psd_nearest_offer(&nearest, c->name);
    return psd_fail(PSD_EINVAL, "there is no command \"%s\"; the nearest is \"%s\"", typed,
                    nearest.name);
}

static int check_usage(const request *r, const command *c)
{
    for (option_id option = 0; option < OPTION_COUNT; option++)
        if (r->values[option] && !command_takes(c, option))
            return psd_fail(PSD_EINVAL, "%s does not take --%s", c->name, option_flag(option));
    int least = 0;
    int most = 0;
    for (const char *at = c->arguments; *at; at += strcspn(at, " "), at += *at == ' ') {
        least += *at != '[';
        most++;
    }
    if (r->argument_count < least || (r->argument_count > most && !strstr(c->arguments, "...")))
        return psd_fail(PSD_EINVAL, "usage: psctl %s [OPTION...] %s", c->name, c->arguments);
    return 0;
}

/* Leaves no command if there is nothing more to do. */
static int choose(request *r, const command **chosen)
{
    bool help = r->values[OPT_HELP];
    if (r->argument_count && !strcmp(r->arguments[0], "help")) {
        help = true;
        r->arguments++;
        r->argument_count--;
    }
    int used;
    const command *c = command_find(r->arguments, r->argument_count, &used);
    if (r->values[OPT_VERSION]) {
        printf("psctl %s\n", psd_version());
    } else if (help) {
        print_help(c);
    } else if (!c) {
        return r->argument_count ? fail_unknown(r)
                                 : psd_fail(PSD_EINVAL, "no command; psctl --help lists them");
    } else {
        r->arguments += used;
        r->argument_count -= used;
        PSD_TRY(check_usage(r, c));
        *chosen = c;
    }
    return 0;
}

int main(int argc, char **argv)
{
    if (argc > 2 && !strcmp(argv[1], "--complete")) {
        complete(argc - 1, argv + 1);
        return EXIT_SUCCESS;
    }
    request r = {0};
    const command *c = NULL;
    int status = parse(argc, argv, 0, &r) < 0 || choose(&r, &c) < 0 ? EXIT_USAGE : EXIT_SUCCESS;
    interruption_arm();
    (void)signal(SIGXFSZ, SIG_IGN);
    if (c && c->run(&r) < 0)
        status = EXIT_FAILURE;
    if ((fflush(stdout) || ferror(stdout)) && !status) {
        psd_error_format("cannot write standard output: %m");
        status = EXIT_FAILURE;
    }
    if (status)
        fprintf(stderr, "psctl: %s\n", psd_last_error());
    return status;
}
