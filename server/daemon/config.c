#include "server/daemon/config.h"

#include <ctype.h>
#include <ini.h>

#include "core/error.h"
#include "core/portable.h"
#include "server/server.h"

#define MAX_LINE_BYTES (CONFIG_TEXT_BYTES + 256)
#define HOUR_MS 3600000

#define OPTION(member, ...)                                                                        \
    {                                                                                              \
        .name = #member, .offset = offsetof(daemon_config, member), __VA_ARGS__                    \
    }

const config_option config_options[CONFIG_OPTIONS] = {
    OPTION(listen, OPTION_LIST, "ADDRESS",
           "Where clients connect: unix:PATH or HOST:PORT, several separated by commas. Port 0 is "
           "any free port. With neither this nor a socket, it is " PSD_SERVER_SOCKET
           " in the data folder.",
           .example = "0.0.0.0:7471"),
    OPTION(socket, OPTION_TEXT, "PATH",
           "A Unix socket to listen on as well. The systemd units set it.",
           .example = "/run/psd/psd.sock"),
    OPTION(
        data_dir, OPTION_TEXT, "DIR",
        "The server's own folder, created if absent. It is required, except under systemd, where "
        "it defaults to the unit's state folder.",
        .example = "/var/lib/psd"),
    OPTION(checkpoint_dir, OPTION_TEXT, "DIR",
           "Where checkpoints go, by default into the data folder. A cluster may share one.",
           .example = "/mnt/shared/psd"),
    OPTION(
        key_file, OPTION_LIST, "FILE",
        "Files of keys from psctl keygen, separated by commas. TCP then uses TLS 1.3, and admits "
        "only their holders.",
        .example = "/etc/psd/keys", .reloads = true),
    OPTION(insecure, OPTION_SWITCH, "yes|no",
           "Serve TCP with no key and no encryption: whoever reaches the port can read and destroy "
           "everything.",
           .initial = false),
    OPTION(threads, OPTION_QUANTITY, "N",
           "Event loops that serve clients; auto is one for each core, up to 16.", .min = 1,
           .max = PSD_MAX_SERVER_THREADS),
    OPTION(max_memory, OPTION_QUANTITY, "SIZE",
           "Memory for rows, past which new ones are refused; auto is nine tenths of the cgroup's "
           "or the machine's.",
           .reloads = true, .unit = PSD_UNIT_BYTES, .min = PSD_MIN_MEMORY, .max = 1ULL << 50),
    OPTION(max_connections, OPTION_QUANTITY, "N", "Connections past which new ones are refused.",
           .reloads = true, .initial = PSD_DEFAULT_MAX_CONNECTIONS, .min = 1, .max = 1000000),
    OPTION(lease_timeout, OPTION_QUANTITY, "TIME",
           "How long a trainer may be silent before another can take its place.", .reloads = true,
           .unit = PSD_UNIT_MS, .initial = PSD_DEFAULT_LEASE_MS, .min = 100, .max = HOUR_MS),
    OPTION(handshake_timeout, OPTION_QUANTITY, "TIME",
           "How long a new connection may take to say who it is.", .reloads = true,
           .unit = PSD_UNIT_MS, .initial = PSD_DEFAULT_HANDSHAKE_MS, .min = 100, .max = HOUR_MS),
    OPTION(keep_checkpoints, OPTION_QUANTITY, "N",
           "Unnamed checkpoints kept for each job. Named ones stay until dropped.", .reloads = true,
           .initial = PSD_DEFAULT_KEEP_CHECKPOINTS, .min = 1, .max = 1000),
    OPTION(metrics, OPTION_TEXT, "ADDRESS",
           "HOST:PORT for /metrics, /healthz and /readyz, or off. The default is 127.0.0.1 and the "
           "first free port from 9471.",
           .example = "127.0.0.1:9471"),
    OPTION(log_level, OPTION_LEVEL, "LEVEL", "error, warning, info or debug.", .reloads = true,
           .initial = PSD_LOG_INFO),
};

/* A value is written as its first word here. */
static const struct {
    option_kind kind;
    const char *word;
    uint64_t value;
} choices[] = {
    {OPTION_SWITCH, "yes", true},
    {OPTION_SWITCH, "no", false},
    {OPTION_SWITCH, "true", true},
    {OPTION_SWITCH, "false", false},
    {OPTION_SWITCH, "on", true},
    {OPTION_SWITCH, "off", false},
    {OPTION_SWITCH, "1", true},
    {OPTION_SWITCH, "0", false},
    {OPTION_LEVEL, "error", PSD_LOG_ERROR},
    {OPTION_LEVEL, "warning", PSD_LOG_WARNING},
    {OPTION_LEVEL, "warn", PSD_LOG_WARNING},
    {OPTION_LEVEL, "info", PSD_LOG_INFO},
    {OPTION_LEVEL, "debug", PSD_LOG_DEBUG},
};

static bool is_text(const config_option *option)
{
    return option->kind == OPTION_TEXT || option->kind == OPTION_LIST;
}

static void *place_of(const daemon_config *config, const config_option *option)
{
    return (char *)config + option->offset;
}

void config_init(daemon_config *config)
{
    memset(config, 0, sizeof *config);
    for (const config_option *o = config_options; o < config_options + CONFIG_OPTIONS; o++)
        if (!is_text(o))
            *(uint64_t *)place_of(config, o) = o->initial;
}

static int set_text(char *text, const config_option *option, const char *value)
{
    size_t length = strlen(text);
    if (length + (length > 0) + strlen(value) >= CONFIG_TEXT_BYTES)
        return psd_fail(PSD_EINVAL, "the value is longer than %d bytes", CONFIG_TEXT_BYTES - 1);
    if (length)
        text[length++] = ',';
    for (const char *at = value; *at; at++) {
        char next = at[strspn(at, " ")];
        bool around_item = !length || text[length - 1] == ',' || !next || next == ',';
        if (option->kind != OPTION_LIST || *at != ' ' || !around_item)
            text[length++] = *at;
    }
    text[length] = 0;
    return 0;
}

static int set_choice(uint64_t *number, const config_option *option, const char *value)
{
    for (size_t i = 0; i < PSD_COUNT_OF(choices); i++) {
        if (choices[i].kind == option->kind && !strcasecmp(value, choices[i].word)) {
            *number = choices[i].value;
            return 0;
        }
    }
    return psd_fail(PSD_EINVAL, "\"%.40s\" is not %s", value,
                    option->kind == OPTION_SWITCH ? "yes or no" : "error, warning, info or debug");
}

static int set_quantity(uint64_t *number, const config_option *option, const char *value)
{
    if (!option->initial && !strcasecmp(value, "auto")) {
        *number = 0;
        return 0;
    }
    PSD_TRY(psd_quantity_parse(value, option->unit, number));
    if (*number < option->min || *number > option->max)
        return psd_fail(PSD_EINVAL, "%s is not from %s to %s", value,
                        psd_quantity_exact(option->min, option->unit).text,
                        psd_quantity_exact(option->max, option->unit).text);
    return 0;
}

int config_set(daemon_config *config, const config_option *option, const char *value, unsigned line)
{
    unsigned *set_at = &config->lines[option - config_options];
    if (*set_at && option->kind != OPTION_LIST)
        return psd_fail(PSD_EINVAL, "it is set twice");
    *set_at = line;
    if (!*value)
        return psd_fail(PSD_EINVAL, "the value is empty");
    void *place = place_of(config, option);
    if (is_text(option))
        return set_text(place, option, value);
    return (option->kind == OPTION_QUANTITY ? set_quantity : set_choice)(place, option, value);
}

const char *config_value(const daemon_config *config, const config_option *option, psd_word *word)
{
    if (is_text(option))
        return place_of(config, option);
    uint64_t number = *(uint64_t *)place_of(config, option);
    for (size_t i = 0; i < PSD_COUNT_OF(choices); i++)
        if (choices[i].kind == option->kind && choices[i].value == number)
            return choices[i].word;
    *word = psd_quantity_exact(number, option->unit);
    return number ? word->text : "auto";
}

bool config_same(const daemon_config *a, const daemon_config *b, const config_option *option)
{
    psd_word words[2];
    return !strcmp(config_value(a, option, &words[0]), config_value(b, option, &words[1]));
}

void config_copy(daemon_config *to, const daemon_config *from, const config_option *option)
{
    memcpy(place_of(to, option), place_of(from, option),
           is_text(option) ? sizeof(config_text) : sizeof(uint64_t));
}

/* ---- The file ---- */

typedef struct reading {
    daemon_config *config;
    FILE *file;
    unsigned line;
    int rc;
} reading;

/* inih would cut a long line and parse the pieces, and it knows no line end but LF. */
static char *read_line(char *line, int size, void *context)
{
    reading *r = context;
    int length = 0;
    int c;
    r->line++;
    while ((c = getc(r->file)) != EOF && c != '\n' && c != '\r') {
        if (!c)
            r->rc = psd_fail(PSD_EINVAL, "the file is binary or UTF-16; save it as UTF-8");
        else if (length + 1 >= size)
            r->rc = psd_fail(PSD_EINVAL, "the line is longer than %d bytes", size - 1);
        if (r->rc < 0)
            return NULL;
        bool no_break_space = c == 0xa0 && length && line[length - 1] == '\xc2';
        length -= no_break_space;
        line[length++] = (char)(no_break_space ? ' ' : c);
    }
    if (c == '\r' && (c = getc(r->file)) != '\n')
        (void)ungetc(c, r->file);
    line[length] = 0;
    return c == EOF && !length ? NULL : line;
}

static int find_option(const char *name, const config_option **option)
{
    char plain[64] = {0};
    for (size_t i = 0; name[i] && i + 1 < sizeof plain; i++)
        plain[i] = (char)(name[i] == '-' || name[i] == ' ' ? '_' : tolower((unsigned char)name[i]));
    psd_nearest nearest = {.typed = plain};
    for (*option = config_options; *option < config_options + CONFIG_OPTIONS; ++*option) {
        if (!strcmp(plain, (*option)->name))
            return 0;
        psd_nearest_offer(&nearest, (*option)->name);
    }
    return psd_fail(PSD_EINVAL, "unknown key \"%.60s\"; the nearest is %s", name, nearest.name);
}

static int apply(reading *r, const char *section, const char *name, const char *value)
{
    if (*section && strcasecmp(section, "psd") && strcasecmp(section, "server"))
        return psd_fail(PSD_EINVAL, "this is under [%s], and the file has no sections", section);
    const config_option *option;
    PSD_TRY(find_option(name, &option));
    char bare[MAX_LINE_BYTES];
    int length = (int)strlen(value);
    bool quoted = *value == '"' || *value == '\'';
    if (quoted && (length < 2 || value[length - 1] != *value))
        return psd_fail(PSD_EINVAL, "%s: the quotes must be around the whole value", option->name);
    (void)snprintf(bare, sizeof bare, "%.*s", length - 2 * quoted, value + quoted);
    int rc = config_set(r->config, option, bare, r->line);
    return rc < 0 ? psd_fail(rc, "%s: %s", option->name, psd_last_error()) : 0;
}

static int on_pair(void *context, const char *section, const char *name, const char *value)
{
    reading *r = context;
    r->rc = apply(r, section, name, value);
    return r->rc == 0;
}

int config_read(daemon_config *config, FILE *file, const char *path)
{
    static char comment_starts[] = "#;";
    ini_inline_comment_prefixes = comment_starts;
    ini_allow_multiline = false;
    ini_stop_on_first_error = true;
    ini_max_line = MAX_LINE_BYTES;

    reading r = {config, file, 0, 0};
    if (ini_parse_stream(read_line, &r, on_pair, &r) && r.rc == 0)
        r.rc = psd_fail(PSD_EINVAL, "the line is neither \"key = value\" nor a comment after #");
    if (r.rc < 0)
        return psd_fail(r.rc, "%s:%u: %s", path, r.line, psd_last_error());
    return ferror(file) ? psd_fail(PSD_EIO, "cannot read %s: %m", path) : 0;
}
