/* complete.c: candidates for the shells' completion. A server that fails just gives none. */
#include <stdio.h>
#include <string.h>

#include "cli/commands.h"
#include "cli/manifest.h"
#include "core/spec.h"

static int put_table(void *unused, const psd_table_info *table)
{
    (void)unused;
    return puts(table->name) < 0;
}

static int put_job(void *unused, const psd_job_info *job)
{
    (void)unused;
    return puts(job->name) < 0;
}

static int put_checkpoint(void *unused, const psd_checkpoint_info *checkpoint)
{
    (void)unused;
    return puts(*checkpoint->name ? checkpoint->name : checkpoint->id) < 0;
}

static int put_jobs(const request *r, psd_admin *admin)
{
    (void)r;
    return psd_admin_jobs(admin, put_job, NULL);
}

static int put_checkpoints(const request *r, psd_admin *admin)
{
    (void)r;
    return psd_admin_checkpoints(admin, put_checkpoint, NULL);
}

static void put_values(const request *r, option_id option)
{
    /* Opening a local folder would create it, or load all its rows. */
    bool remote = !r->options.servers || strncmp(r->options.servers, "local:", strlen("local:"));
    psd_client *client;
    if (option == OPT_TABLE && remote && open_reader(r, &client) == 0) {
        (void)psd_table_list(client, put_table, NULL);
        psd_abandon(client);
    }
    if (option == OPT_JOB && remote)
        (void)with_admin(r, put_jobs);
    if ((option == OPT_CHECKPOINT || option == OPT_SINCE) && remote)
        (void)with_admin(r, put_checkpoints);
    for (size_t i = 0; option == OPT_FORMAT && formats[i]; i++)
        puts(formats[i]->name);
    for (psd_optimizer_kind kind = 0; option == OPT_OPTIMIZER && psd_optimizer_name(kind); kind++)
        puts(psd_optimizer_name(kind));
    for (psd_role role = PSD_ROLE_READ; option == OPT_ROLE && role <= PSD_ROLE_ADMIN; role++)
        puts(psd_role_name(role));
}

static void put_commands(const request *r)
{
    const char *last = "";
    for (const command *c = commands; c->name; last = c++->name) {
        size_t length = strcspn(c->name, " ");
        if (!r->argument_count && strncmp(last, c->name, length + 1))
            printf("%.*s\n", (int)length, c->name);
        else if (r->argument_count == 1 && c->name[length] &&
                 !strncmp(r->arguments[0], c->name, length))
            puts(c->name + length + 1);
    }
}

void print_completions(const request *r, option_id pending, bool flags)
{
    int used;
    const command *c = command_find(r->arguments, r->argument_count, &used);
    if (pending != OPTION_COUNT) {
        put_values(r, pending);
    } else if (flags) {
        for (option_id option = 0; option < OPTION_COUNT; option++)
            if (command_takes(c, option))
                printf("--%s\n", option_flag(option));
    } else if (!c) {
        put_commands(r);
    } else if (r->argument_count == used) {
        const char *first = c->arguments + (*c->arguments == '[');
        if (!strncmp(first, "TABLE", strlen("TABLE")))
            put_values(r, OPT_TABLE);
        else if (!strncmp(first, "CHECKPOINT", strlen("CHECKPOINT")))
            put_values(r, OPT_CHECKPOINT);
        else if (!strcmp(first, "JOB"))
            put_values(r, OPT_JOB);
    }
}
