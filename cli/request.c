#include "cli/request.h"

#include <math.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdlib.h>

#include "cli/decimal.h"

const char *option_flag(option_id option)
{
#define FLAG(name, flag, ...) flag,
    static const char *const flags[] = {CLI_OPTIONS(FLAG)};
#undef FLAG
    return flags[option];
}

int option_quantity(const request *r, option_id option, psd_unit unit, uint64_t min, uint64_t max,
                    uint64_t *value)
{
    if (!r->values[option])
        return 0;
    if (psd_quantity_parse(r->values[option], unit, value) < 0)
        return fail_option(option);
    if (*value < min || *value > max)
        return psd_fail(PSD_EINVAL, "--%s must be from %s to %s", option_flag(option),
                        psd_quantity_exact(min, unit).text, psd_quantity_exact(max, unit).text);
    return 0;
}

int parse_real(const char *text, double *value)
{
    char *end;
    *value = strtod(text, &end);
    if (end == text || *end || !isfinite(*value))
        return psd_fail(PSD_EINVAL, "\"%.40s\" is not a number", text);
    return 0;
}

int option_real(const request *r, option_id option, double *value)
{
    return r->values[option] && parse_real(r->values[option], value) < 0 ? fail_option(option) : 0;
}

int parse_key(const char *text, uint64_t *key)
{
    const char *end = decimal_get_key(text, key);
    if (!end || *end)
        return psd_fail(PSD_EINVAL, "\"%.40s\" is not a whole number of at most 64 bits", text);
    return 0;
}

const char *request_job(const request *r)
{
    return r->options.job ? r->options.job : "default";
}

static atomic_bool interrupted;

static void on_signal(int number)
{
    (void)number;
    interrupted = true;
}

void interruption_arm(void)
{
    static const int signals[] = {SIGINT, SIGTERM, SIGHUP};
    const struct sigaction action = {.sa_handler = on_signal, .sa_flags = SA_RESETHAND};
    for (size_t i = 0; i < sizeof signals / sizeof *signals; i++) {
        struct sigaction inherited; /* nohup's choice stands */
        if (!sigaction(signals[i], NULL, &inherited) && inherited.sa_handler != SIG_IGN)
            sigaction(signals[i], &action, NULL);
    }
}

bool interruption_seen(void *unused)
{
    (void)unused;
    return interrupted;
}

int interruption_check(void)
{
    return interrupted ? psd_fail(PSD_EINTERRUPTED, "interrupted") : 0;
}

int open_reader(const request *r, psd_client **client)
{
    psd_options options = r->options;
    options.mode = PSD_MODE_READ_ONLY;
    return psd_open(&options, client);
}

int with_table(const request *r, int (*work)(const request *, psd_client *, psd_table *))
{
    psd_client *client;
    psd_table *table;
    PSD_TRY(open_reader(r, &client));
    int rc = psd_table_open(client, r->arguments[0], NULL, &table);
    if (rc == 0)
        rc = work(r, client, table);
    psd_abandon(client);
    return rc;
}

int with_admin(const request *r, int (*work)(const request *, psd_admin *))
{
    psd_admin *admin;
    PSD_TRY(psd_admin_open(&r->options, &admin));
    int rc = work(r, admin);
    psd_admin_close(admin);
    return rc;
}

int with_editor(const request *r, int (*work)(const request *, psd_client *, void *), void *context)
{
    psd_client *editor;
    PSD_TRY(psd_admin_edit(&r->options, &editor));
    int rc = work(r, editor, context);
    if (rc == 0)
        rc = interruption_check();
    if (rc == 0)
        return psd_close(editor);
    psd_error failure;
    psd_error_save(&failure, rc);
    psd_abandon(editor);
    return psd_error_raise(&failure);
}

static int match_table(void *context, const psd_table_info *table)
{
    psd_table_info *wanted = context;
    if (strcmp(table->name, wanted->name))
        return 0;
    *wanted = (psd_table_info){wanted->name, table->spec, table->rows, table->bytes};
    return 1;
}

int table_info(psd_client *client, const char *name, psd_table_info *info)
{
    info->name = name;
    int rc = psd_table_list(client, match_table, info);
    if (rc == 0)
        return psd_fail(PSD_ENOTFOUND, "the job has no table \"%s\"", name);
    return rc < 0 ? rc : 0;
}
