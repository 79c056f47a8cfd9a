#include "bench/common.h"

#include <errno.h>
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdarg.h>
#include <stdatomic.h>
#include <strings.h>
#include <unistd.h>

static cluster running;

void die(const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    fflush(stdout);
    fputs("psd-bench: ", stderr);
    vfprintf(stderr, format, arguments);
    fputc('\n', stderr);
    va_end(arguments);
    stop_cluster();
    /* The library's threads may still run, so no exit handler may. */
    _exit(EXIT_FAILURE);
}

void *allocate(size_t count, size_t size)
{
    void *memory = calloc(larger(count, 1), size);
    if (!memory)
        die("out of memory for %zu items of %zu bytes", count, size);
    return memory;
}

void *device_copy_of(psd_client *client, const void *from, size_t bytes)
{
    void *memory = NULL;
    MUST(psd_device_alloc(client, bytes, &memory));
    if (from)
        MUST(psd_device_copy(client, memory, from, bytes, NULL));
    return memory;
}

size_t smaller(size_t a, size_t b)
{
    return a < b ? a : b;
}

size_t larger(size_t a, size_t b)
{
    return a > b ? a : b;
}

size_t cached_row_bytes(const psd_table_spec *spec)
{
    return (spec->width + psd_state_width(spec)) * sizeof(float) + 80;
}

size_t core_count(void)
{
    cpu_set_t cores;
    return sched_getaffinity(0, sizeof cores, &cores) ? 1 : (size_t)CPU_COUNT(&cores);
}

typedef struct loop {
    atomic_size_t next;
    size_t count;
    void (*body)(void *, size_t);
    void *context;
} loop;

static void *take_part(void *shared)
{
    loop *work = shared;
    for (size_t i; (i = work->next++) < work->count;)
        work->body(work->context, i);
    return NULL;
}

void parallel_for(size_t count, void (*body)(void *, size_t), void *context)
{
    loop work = {0, count, body, context};
    size_t helpers = smaller(core_count(), larger(count, 1)) - 1;
    pthread_t *threads = allocate(helpers, sizeof *threads);
    for (size_t i = 0; i < helpers; i++)
        if (pthread_create(&threads[i], NULL, take_part, &work))
            die("cannot start a thread");
    take_part(&work);
    for (size_t i = 0; i < helpers; i++)
        pthread_join(threads[i], NULL);
    free(threads);
}

double parse_number(struct argp_state *state, const char *option, const char *text, double low,
                    double high, bool fractional)
{
    char *end;
    double value = strtod(text, &end);
    if (end == text || *end || !(value >= low && value <= high) ||
        (!fractional && value != floor(value)))
        argp_error(state, "--%s takes a %snumber from %.10g to %.10g, not \"%s\"", option,
                   fractional ? "" : "whole ", low, high, text);
    return value;
}

size_t parse_name(struct argp_state *state, const char *option, const char *text,
                  const char *const *names, size_t count)
{
    for (size_t i = 0; i < count; i++)
        if (!strcasecmp(text, names[i]))
            return i;
    argp_error(state, "there is no %s \"%s\"", option, text);
    return 0;
}

unsigned parse_names(struct argp_state *state, const char *option, char *text,
                     const char *const *names, size_t count)
{
    if (!strcasecmp(text, "all"))
        return (1U << count) - 1;
    unsigned chosen = 0;
    while (text)
        chosen |= 1U << parse_name(state, option, strsep(&text, ","), names, count);
    return chosen;
}

void print_json(json_t *value)
{
    if (!value || json_dumpf(value, stdout, JSON_REAL_PRECISION(5)) || puts("") < 0 ||
        fflush(stdout))
        die("cannot write the result: %s", strerror(errno));
    json_decref(value);
}

static void make_key(void)
{
    support_path program;
    support_format(running.key_file, "%s/key", running.folder);
    support_output output = support_run((const char *[]){
        support_program(program, "psctl"), "keygen", "--role", "admin", running.key_file, NULL});
    if (output.status)
        die("no key for TLS: %s", output.err);
    free(output.out);
    free(output.err);
}

cluster *start_cluster(cluster_options options)
{
    stop_cluster();
    if (!support_folder_create(running.folder))
        die("cannot make a temporary folder");
    const char **argument = running.arguments;
    *argument++ = options.tls ? "--key-file" : "--insecure";
    if (options.tls) {
        make_key();
        *argument++ = running.key_file;
    }
    if (options.threads) {
        *argument++ = "--threads";
        *argument++ = support_format(running.threads, "%u", options.threads);
    }
    for (running.count = 0; running.count < options.count; running.count++) {
        support_daemon *daemon = &running.daemons[running.count];
        support_daemon_init(daemon, running.folder, running.count, true);
        daemon->arguments = running.arguments;
        if (!support_daemon_start(daemon))
            die("cannot start psd");
    }
    if (options.count)
        support_server_list(running.servers, running.daemons, running.count);
    else
        support_format(running.servers, "local:%s/local", running.folder);
    return &running;
}

void stop_cluster(void)
{
    for (unsigned i = 0; i < running.count; i++)
        support_daemon_stop(&running.daemons[i], SIGKILL);
    if (running.folder[0])
        support_folder_remove(running.folder);
    running = (cluster){0};
}

psd_options options_for(const cluster *servers, const char *device)
{
    /* The environment's key is for other servers. */
    unsetenv("PSD_KEY_FILE");
    return (psd_options){.size = sizeof(psd_options),
                         .servers = servers->servers,
                         .device = device,
                         .checkpoint_interval_ms = PSD_NEVER,
                         .key_file = servers->key_file[0] ? servers->key_file : NULL};
}
