#include "server/daemon/arguments.h"

#include <argp.h>
#include <stdlib.h>
#include <string.h>

#include "core/error.h"
#include "core/portable.h"

enum { KEY_CHECK = 256, KEY_EXAMPLE, KEY_REFERENCE, KEY_OPTIONS, COMMENT_COLUMNS = 96 };

static const char *default_of(const config_option *option, psd_word *word)
{
    static daemon_config defaults;
    config_init(&defaults);
    return config_value(&defaults, option, word);
}

static void print_comment(const char *text)
{
    while (*text) {
        size_t length = strlen(text);
        if (length > COMMENT_COLUMNS)
            length = (size_t)((const char *)memrchr(text, ' ', COMMENT_COLUMNS) - text);
        printf("# %.*s\n", (int)length, text);
        text += length + (text[length] == ' ');
    }
}

static void print_example(void)
{
    print_comment(
        "Settings of psd, one \"key = value\" to a line. A flag of the same name overrides "
        "this file. Check it with: psd --check-config --config FILE");
    for (const config_option *o = config_options; o < config_options + CONFIG_OPTIONS; o++) {
        psd_word word;
        putchar('\n');
        print_comment(o->help);
        if (o->reloads)
            print_comment("A reload applies it.");
        printf("#%s = %s\n", o->name, o->example ? o->example : default_of(o, &word));
    }
}

static void print_reference(void)
{
    puts("| Key | Default | Reloads | Meaning |\n|---|---|---|---|");
    for (const config_option *o = config_options; o < config_options + CONFIG_OPTIONS; o++) {
        psd_word word;
        printf("| `%s` | %s | %s | %s |\n", o->name, default_of(o, &word),
               o->reloads ? "yes" : "no", o->help);
    }
}

void config_print(const daemon_config *config)
{
    for (const config_option *o = config_options; o < config_options + CONFIG_OPTIONS; o++) {
        psd_word word;
        const char *value = config_value(config, o, &word);
        if (*value)
            printf("%s = %s\n", o->name, value);
    }
}

static error_t parse_flag(int key, char *value, struct argp_state *state)
{
    daemon_arguments *arguments = state->input;
    switch (key) {
    case 'c':
        arguments->config_path = value;
        return 0;
    case KEY_CHECK:
        arguments->check_only = true;
        return 0;
    case KEY_EXAMPLE:
        print_example();
        exit(0);
    case KEY_REFERENCE:
        print_reference();
        exit(0);
    case 'V':
        printf("psd %s\n", psd_version());
        exit(0);
    case ARGP_KEY_ARG:
        if (!arguments->check_only || arguments->config_path)
            argp_error(state, "unexpected argument \"%s\"", value);
        arguments->config_path = value;
        return 0;
    default:
        if (key < KEY_OPTIONS || key >= KEY_OPTIONS + CONFIG_OPTIONS)
            return ARGP_ERR_UNKNOWN;
        const config_option *option = &config_options[key - KEY_OPTIONS];
        if (config_set(&arguments->flags, option, value ? value : "yes", 1) < 0)
            argp_error(state, "%s: %s", option->name, psd_last_error());
        return 0;
    }
}

void arguments_parse(int argc, char **argv, daemon_arguments *arguments)
{
    static const struct argp_option actions[] = {
        {"config", 'c', "FILE", 0, "Read settings from this file; flags override it", 1},
        {"check-config", KEY_CHECK, NULL, 0, "Check the settings, print them and exit", 1},
        {"example-config", KEY_EXAMPLE, NULL, 0, "Print a commented file of every setting", 1},
        {"reference", KEY_REFERENCE, NULL, OPTION_HIDDEN, NULL, 1},
        {"version", 'V', NULL, 0, "Print the version", -1},
        {.doc = "Settings:", .group = 2},
    };
    struct argp_option flags[PSD_COUNT_OF(actions) + CONFIG_OPTIONS + 1] = {0};
    struct {
        char name[32], help[512];
    } texts[CONFIG_OPTIONS];
    memcpy(flags, actions, sizeof actions);
    for (int i = 0; i < CONFIG_OPTIONS; i++) {
        const config_option *o = &config_options[i];
        psd_word word;
        const char *initial = default_of(o, &word);
        (void)snprintf(texts[i].name, sizeof texts[i].name, "%s", o->name);
        for (char *at = texts[i].name; (at = strchr(at, '_'));)
            *at = '-';
        (void)snprintf(texts[i].help, sizeof texts[i].help, "%s%s%s%s%s", o->help,
                       *initial ? " Default: " : "", initial, *initial ? "." : "",
                       o->reloads ? " SIGHUP reloads it." : "");
        flags[PSD_COUNT_OF(actions) + i] =
            (struct argp_option){texts[i].name, KEY_OPTIONS + i,
                                 o->argument,   o->kind == OPTION_SWITCH ? OPTION_ARG_OPTIONAL : 0,
                                 texts[i].help, 2};
    }
    const struct argp parser = {
        .options = flags,
        .parser = parse_flag,
        .doc = "Serve shards of sparse embedding tables.\v"
               "In the file, a setting is written \"max_memory = 64G\". Once psd serves, it prints "
               "\"ready\" and its addresses on standard output; it logs to standard error. SIGHUP "
               "reloads the file and the keys. SIGTERM and SIGINT save what is running, and stop."};
    config_init(&arguments->flags);
    argp_err_exit_status = EXIT_BAD_CONFIG;
    (void)argp_parse(&parser, argc, argv, 0, NULL, arguments);
}

int arguments_resolve(const daemon_arguments *arguments, daemon_config *config)
{
    config_init(config);
    if (arguments->config_path) {
        FILE *file = fopen(arguments->config_path, "re");
        if (!file)
            return psd_fail(PSD_EIO, "cannot open %s: %m", arguments->config_path);
        int rc = config_read(config, file, arguments->config_path);
        (void)fclose(file);
        PSD_TRY(rc);
    }
    for (size_t i = 0; i < CONFIG_OPTIONS; i++)
        if (arguments->flags.lines[i])
            config_copy(config, &arguments->flags, &config_options[i]);
    const char *state_folder = getenv("STATE_DIRECTORY");
    if (!*config->data_dir && state_folder)
        (void)snprintf(config->data_dir, sizeof config->data_dir, "%s", state_folder);
    return 0;
}
