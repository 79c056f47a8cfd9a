/* process.h: temporary folders, child processes and real psd daemons.
 *
 * psd-bench uses this too, so it knows no test framework: a call that fails says why on stderr,
 * and returns false or -1. A child is killed when the thread that started it ends. */
#ifndef PSD_SUPPORT_PROCESS_H
#define PSD_SUPPORT_PROCESS_H

#include <stdbool.h>
#include <stdint.h>
#include <sys/types.h>

#define SUPPORT_PATH_BYTES 512

typedef char support_path[SUPPORT_PATH_BYTES];

/* Aborts if the text does not fit. */
__attribute__((format(printf, 2, 3))) char *support_format(support_path path, const char *format,
                                                           ...);

double support_seconds(void);
void support_sleep_us(uint64_t microseconds);

/* A new folder under $TMPDIR or /tmp. */
bool support_folder_create(support_path folder);
void support_folder_remove(const char *folder);

/* The bytes of all files under a folder. */
uint64_t support_folder_bytes(const char *folder);

/* Copies a text file to stderr. */
void support_print_file(const char *path);

/* One of psd's programs: beside this executable, or in the bin folder of its build tree. */
char *support_program(support_path path, const char *name);

/* Runs argv[0], from PATH if it has no slash. Its output is appended to the file `log`, if any. */
pid_t support_spawn(const char *const argv[], const char *log);

/* Sends the signal unless it is 0, and waits. Returns the exit status, or 128 plus the signal. */
int support_reap(pid_t pid, int signal);

typedef struct support_output {
    int status;
    char *out, *err; /* the caller frees both */
} support_output;

/* Runs a program to its end, and returns what it wrote. */
support_output support_run(const char *const argv[]);

/* A running process's resident memory, and the CPU time of all its threads. */
uint64_t support_resident_bytes(pid_t pid);
double support_cpu_seconds(pid_t pid);

/* A loopback port that was free a moment ago. */
int support_free_port(void);

/* Waits until the child accepts connections at "unix:PATH" or "127.0.0.1:PORT". If it ends first
 * or takes too long, it is reaped, and its log goes to stderr. */
bool support_await_listener(pid_t pid, const char *address, const char *log);

typedef struct support_daemon {
    pid_t pid; /* 0 while it is not running */
    support_path address, data_dir, log;
    const char *const *arguments; /* optional: more of them, ending with NULL */
} support_daemon;

/* Names a daemon whose files lie in `folder`. For TCP, add --insecure or keys to its arguments. */
void support_daemon_init(support_daemon *daemon, const char *folder, unsigned number, bool tcp);

/* Returns once it listens. A daemon that was stopped starts again on the same address and data. */
bool support_daemon_start(support_daemon *daemon);

/* As support_reap; 0 if it was not running. */
int support_daemon_stop(support_daemon *daemon, int signal);

/* Their addresses, separated by commas. */
char *support_server_list(support_path list, const support_daemon *daemons, unsigned count);

#endif
