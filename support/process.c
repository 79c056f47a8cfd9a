#include "support/process.h"

#include <arpa/inet.h>
#include <fcntl.h>
#include <ftw.h>
#include <signal.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

enum { START_SECONDS = 120, MAX_ARGUMENTS = 32, WALK_DESCRIPTORS = 16 };

char *support_format(support_path path, const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    int length = vsnprintf(path, SUPPORT_PATH_BYTES, format, arguments);
    va_end(arguments);
    if (length < 0 || length >= SUPPORT_PATH_BYTES) {
        fprintf(stderr, "too long: %s\n", path);
        abort();
    }
    return path;
}

static double seconds_on(clockid_t clock)
{
    struct timespec now;
    return clock_gettime(clock, &now) ? -1 : (double)now.tv_sec + (double)now.tv_nsec * 1e-9;
}

double support_seconds(void)
{
    return seconds_on(CLOCK_MONOTONIC);
}

void support_sleep_us(uint64_t microseconds)
{
    struct timespec span = {(time_t)(microseconds / 1000000),
                            (long)(microseconds % 1000000 * 1000)};
    nanosleep(&span, NULL);
}

bool support_folder_create(support_path folder)
{
    const char *parent = getenv("TMPDIR");
    if (mkdtemp(support_format(folder, "%s/psd-XXXXXX", parent && *parent ? parent : "/tmp")))
        return true;
    perror(folder);
    return false;
}

static int remove_entry(const char *path, const struct stat *status, int kind, struct FTW *walk)
{
    (void)status, (void)kind, (void)walk;
    if (remove(path))
        perror(path);
    return 0;
}

void support_folder_remove(const char *folder)
{
    nftw(folder, remove_entry, WALK_DESCRIPTORS, FTW_DEPTH | FTW_PHYS);
}

static _Thread_local uint64_t walked_bytes;

static int add_entry(const char *path, const struct stat *status, int kind)
{
    (void)path;
    if (kind == FTW_F)
        walked_bytes += (uint64_t)status->st_size;
    return 0;
}

uint64_t support_folder_bytes(const char *folder)
{
    walked_bytes = 0;
    ftw(folder, add_entry, WALK_DESCRIPTORS);
    return walked_bytes;
}

void support_print_file(const char *path)
{
    FILE *file = fopen(path, "re");
    if (!file)
        return;
    for (char line[256]; fgets(line, sizeof line, file);)
        fputs(line, stderr);
    fclose(file);
}

char *support_program(support_path path, const char *name)
{
    support_path self = "";
    if (readlink("/proc/self/exe", self, sizeof self - 1) > 0)
        *strrchr(self, '/') = 0;
    if (access(support_format(path, "%s/%s", self, name), X_OK))
        support_format(path, "%s/../../bin/%s", self, name);
    return path;
}

static pid_t spawn_onto(const char *const argv[], int out, int err)
{
    pid_t pid = fork();
    if (pid == 0) {
        prctl(PR_SET_PDEATHSIG, SIGKILL);
        dup2(out, STDOUT_FILENO);
        dup2(err, STDERR_FILENO);
        execvp(argv[0], (char *const *)argv);
        perror(argv[0]);
        _exit(127);
    }
    if (pid < 0)
        perror("fork");
    return pid;
}

pid_t support_spawn(const char *const argv[], const char *log)
{
    if (!log)
        return spawn_onto(argv, STDOUT_FILENO, STDERR_FILENO);
    int output = open(log, O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC, 0600);
    if (output < 0) {
        perror(log);
        return -1;
    }
    pid_t pid = spawn_onto(argv, output, output);
    close(output);
    return pid;
}

/* Reads all of a file, and closes it. */
static char *take_text(int file)
{
    off_t bytes = lseek(file, 0, SEEK_END);
    char *text = bytes < 0 ? NULL : calloc(1, (size_t)bytes + 1);
    if (!text || pread(file, text, (size_t)bytes, 0) != bytes) {
        perror("a program's output");
        abort();
    }
    close(file);
    return text;
}

support_output support_run(const char *const argv[])
{
    int out = memfd_create("stdout", MFD_CLOEXEC);
    int err = memfd_create("stderr", MFD_CLOEXEC);
    int status = support_reap(spawn_onto(argv, out, err), 0);
    return (support_output){status, take_text(out), take_text(err)};
}

uint64_t support_resident_bytes(pid_t pid)
{
    support_path text;
    FILE *file = fopen(support_format(text, "/proc/%d/statm", (int)pid), "re");
    if (!file || !fgets(text, sizeof text, file)) {
        perror(text);
        abort();
    }
    fclose(file);
    return strtoull(strchr(text, ' '), NULL, 10) * (uint64_t)sysconf(_SC_PAGESIZE);
}

double support_cpu_seconds(pid_t pid)
{
    clockid_t clock;
    return clock_getcpuclockid(pid, &clock) ? -1 : seconds_on(clock);
}

int support_reap(pid_t pid, int signal)
{
    int status;
    if (pid <= 0 || (signal && kill(pid, signal)) || waitpid(pid, &status, 0) < 0)
        return -1;
    return WIFEXITED(status) ? WEXITSTATUS(status) : 128 + WTERMSIG(status);
}

static struct sockaddr_in loopback(int port)
{
    return (struct sockaddr_in){.sin_family = AF_INET,
                                .sin_port = htons((uint16_t)port),
                                .sin_addr.s_addr = htonl(INADDR_LOOPBACK)};
}

int support_free_port(void)
{
    struct sockaddr_in address = loopback(0);
    socklen_t bytes = sizeof address;
    int probe = socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0);
    bool bound = !bind(probe, (struct sockaddr *)&address, bytes) &&
                 !getsockname(probe, (struct sockaddr *)&address, &bytes);
    if (!bound)
        perror("no free port");
    close(probe);
    return bound ? ntohs(address.sin_port) : -1;
}

static bool connects(const struct sockaddr *address, socklen_t bytes)
{
    int probe = socket(address->sa_family, SOCK_STREAM | SOCK_CLOEXEC, 0);
    bool connected = !connect(probe, address, bytes);
    close(probe);
    return connected;
}

static bool listens(const char *address)
{
    const char *rest = strchr(address, ':') + 1;
    if (*rest != '/') {
        struct sockaddr_in tcp = loopback((int)strtol(rest, NULL, 10));
        return connects((struct sockaddr *)&tcp, sizeof tcp);
    }
    struct sockaddr_un local = {.sun_family = AF_UNIX};
    snprintf(local.sun_path, sizeof local.sun_path, "%s", rest);
    return connects((struct sockaddr *)&local, sizeof local);
}

bool support_await_listener(pid_t pid, const char *address, const char *log)
{
    double deadline = support_seconds() + START_SECONDS;
    while (pid > 0 && waitpid(pid, NULL, WNOHANG) == 0) {
        if (listens(address))
            return true;
        if (support_seconds() > deadline)
            kill(pid, SIGKILL);
        support_sleep_us(2000);
    }
    fprintf(stderr, "the server for %s did not start:\n", address);
    support_print_file(log);
    return false;
}

void support_daemon_init(support_daemon *daemon, const char *folder, unsigned number, bool tcp)
{
    *daemon = (support_daemon){0};
    if (tcp)
        support_format(daemon->address, "127.0.0.1:%d", support_free_port());
    else
        support_format(daemon->address, "unix:%s/psd%u.sock", folder, number);
    support_format(daemon->data_dir, "%s/psd%u", folder, number);
    support_format(daemon->log, "%s/psd%u.log", folder, number);
}

bool support_daemon_start(support_daemon *daemon)
{
    support_path program;
    const char *argv[MAX_ARGUMENTS] = {support_program(program, "psd"),
                                       "--listen",
                                       daemon->address,
                                       "--data-dir",
                                       daemon->data_dir,
                                       "--metrics",
                                       "off"};
    size_t count = 7;
    for (const char *const *more = daemon->arguments; more && *more; more++) {
        if (count == MAX_ARGUMENTS - 1)
            abort();
        argv[count++] = *more;
    }
    pid_t pid = support_spawn(argv, daemon->log);
    daemon->pid = support_await_listener(pid, daemon->address, daemon->log) ? pid : 0;
    return daemon->pid != 0;
}

int support_daemon_stop(support_daemon *daemon, int signal)
{
    int status = daemon->pid ? support_reap(daemon->pid, signal) : 0;
    daemon->pid = 0;
    return status;
}

char *support_server_list(support_path list, const support_daemon *daemons, unsigned count)
{
    support_path earlier = "";
    for (unsigned i = 0; i < count; i++) {
        support_format(list, "%s%s", earlier, daemons[i].address);
        support_format(earlier, "%s,", list);
    }
    return list;
}
