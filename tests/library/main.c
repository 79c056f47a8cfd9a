/* main.c: runs the library's tests on each backend.
 *
 *   PSD_TEST_DEVICE   cpu or cuda:N; by default both, skipping CUDA where there is none
 *   PSD_TEST_FILTER   patterns of FILE/TEST to run, separated by commas, such as 'ctr*,*pins*'
 *   PSD_TEST_SKIP     patterns to leave out
 *   PSD_TEST_SCALE    multiplies the rounds and steps of the long tests; 1, or 0.3 if sanitized
 *   PSD_TEST_SEED     the seed of the first round; default 1
 *   PSD_TEST_LARGE    if set, also the tests that need tens of gigabytes
 *   PSD_TEST_LOGS     if set, a failure prints the logs of its daemons
 *   PSD_TEST_TIMEOUT  seconds after which one test ends the run; by default none does */
#include <fnmatch.h>
#include <unistd.h>

#include "tests/library/harness.h"

enum { MAX_TESTS = 256 };

typedef struct test {
    support_path name;
    void (*run)(void);
    test_kind kind;
} test;

static test tests[MAX_TESTS];
static size_t test_count;
static const char *device;

void register_test(const char *file, const char *name, void (*run)(void), test_kind kind)
{
    if (test_count == MAX_TESTS)
        abort();
    test *added = &tests[test_count++];
    const char *topic = strrchr(file, '/') + strlen("/test_");
    support_format(added->name, "%.*s/%s", (int)strcspn(topic, "."), topic, name);
    added->run = run;
    added->kind = kind;
}

static bool matches(const char *variable, const char *name, bool fallback)
{
    const char *patterns = getenv(variable);
    if (!patterns)
        return fallback;
    support_path copy;
    char *rest = support_format(copy, "%s", patterns);
    while (rest)
        if (!fnmatch(strsep(&rest, ","), name, 0))
            return true;
    return false;
}

static void time_out(int signal)
{
    (void)signal;
    static const char lead[] = "the test timed out while at: ";
    if (write(STDERR_FILENO, lead, sizeof lead - 1) > 0)
        (void)!write(STDERR_FILENO, activity, strlen(activity));
    _exit(EXIT_FAILURE);
}

static double started;

static int begin(void **state)
{
    (void)state;
    started = support_seconds();
    alarm((unsigned)number_from("PSD_TEST_TIMEOUT", 0));
    fixture_begin(device, NULL);
    return 0;
}

static int end(void **state)
{
    (void)state;
    fixture_end();
    alarm(0);
    if (support_seconds() - started > 1)
        print_message("             %.1f s\n", support_seconds() - started);
    return 0;
}

static void run_chosen(void **state)
{
    const test *chosen = *state;
    if (chosen->kind == ON_REQUEST && !getenv("PSD_TEST_LARGE")) {
        print_message("             set PSD_TEST_LARGE=1 to run this\n");
        skip();
    }
    chosen->run();
}

/* Returns the number of failures. */
static int run_on(const char *name)
{
    static struct CMUnitTest chosen[MAX_TESTS];
    size_t count = 0;
    device = name;
    for (test *t = tests; t < tests + test_count; t++)
        if (t->kind != IN_A_CHILD && (t->kind != ON_THE_CPU || !strcmp(device, "cpu")) &&
            matches("PSD_TEST_FILTER", t->name, true) && !matches("PSD_TEST_SKIP", t->name, false))
            chosen[count++] = (struct CMUnitTest){t->name, run_chosen, begin, end, t};
    if (!count) {
        print_error("no test for %s matches\n", device);
        return 1;
    }
    print_message("On %s:\n", device);
    return _cmocka_run_group_tests(device, chosen, count, NULL, NULL);
}

static bool gpu_is_there(void)
{
    fixture_begin("cuda:0", NULL);
    bool absent = TRY_OPEN_CLIENT() == PSD_EDEVICE;
    if (absent)
        print_message("[  SKIPPED ] every test on CUDA: %s\n", psd_last_error());
    fixture_end();
    return !absent;
}

static int run_child(const char *name, const char *its_device, const char *folder)
{
    for (const test *t = tests; t < tests + test_count; t++) {
        if (t->kind == IN_A_CHILD && !strcmp(strchr(t->name, '/') + 1, name)) {
            fixture_begin(its_device, folder);
            t->run();
            return EXIT_SUCCESS;
        }
    }
    return EXIT_FAILURE;
}

int main(int argc, char **argv)
{
    /* A key for the user's own servers would make clients speak TLS to the tests'. */
    unsetenv("PSD_KEY_FILE");
    if (argc == 4)
        return run_child(argv[1], argv[2], argv[3]);
    setvbuf(stdout, NULL, _IOLBF, 0);
    signal(SIGALRM, time_out);
    const char *only = getenv("PSD_TEST_DEVICE");
    int failures = run_on(only ? only : "cpu");
    if (!only && gpu_is_there())
        failures += run_on("cuda:0");
    return failures ? EXIT_FAILURE : EXIT_SUCCESS;
}
