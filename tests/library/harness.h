/* harness.h: what the library's black-box tests share. Only psd.h reaches the product.
 *
 * Every test runs once for each backend, in a new folder. Whatever it gets from these helpers
 * (clients, daemons, host and device memory) is released when it ends, even by failing. */
#ifndef PSD_TESTS_LIBRARY_HARNESS_H
#define PSD_TESTS_LIBRARY_HARNESS_H

#include <inttypes.h>
#include <math.h>
#include <setjmp.h>
#include <signal.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include <cmocka.h>

#include "psd.h"
#include "support/process.h"
#include "support/random.h"
#include "support/stream.h"
#include "tests/rounds.h"

#define COUNT_OF(array) (sizeof(array) / sizeof((array)[0]))
#define KIB ((uint64_t)1 << 10)
#define MIB ((uint64_t)1 << 20)
#define GIB ((uint64_t)1 << 30)

/* ---- Running ---- */

typedef enum test_kind {
    ON_EVERY_BACKEND,
    ON_THE_CPU, /* nothing in it depends on the backend */
    ON_REQUEST, /* takes many gigabytes */
    IN_A_CHILD, /* no test, but a process that one starts */
} test_kind;

void register_test(const char *file, const char *name, void (*run)(void), test_kind kind);

#define TEST_OF_KIND(name, kind)                                                                   \
    static void name(void);                                                                        \
    __attribute__((constructor)) static void register_##name(void)                                 \
    {                                                                                              \
        register_test(__FILE__, #name, name, kind);                                                \
    }                                                                                              \
    static void name(void)

#define TEST(name) TEST_OF_KIND(name, ON_EVERY_BACKEND)
#define CPU_TEST(name) TEST_OF_KIND(name, ON_THE_CPU)
#define LARGE_TEST(name) TEST_OF_KIND(name, ON_REQUEST)
#define CHILD(name) TEST_OF_KIND(name, IN_A_CHILD)

/* A child gives its parent's folder, and a test NULL. */
void fixture_begin(const char *device, const char *folder);
void fixture_end(void);

const char *device_name(void);
bool on_gpu(void);
const char *work_folder(void);

/* ---- Checking ---- */

/* Says what the test is doing. It is printed with any failure that follows. */
__attribute__((format(printf, 1, 2))) void doing(const char *format, ...);
extern support_path activity;

__attribute__((format(printf, 3, 4))) _Noreturn void fail_at(const char *file, int line,
                                                             const char *format, ...);
void expect_code(const char *file, int line, const char *call, int code, int wanted,
                 const char *words);
void expect_equal(const char *file, int line, const char *what, uint64_t value, uint64_t wanted);
void expect_near(const char *file, int line, const char *what, double value, double wanted,
                 double tolerance);
void expect_floats(const char *file, int line, const char *what, const float *values,
                   const float *wanted, size_t count);

#define FAIL(...) fail_at(__FILE__, __LINE__, __VA_ARGS__)
#define EXPECT(condition) ((condition) ? (void)0 : FAIL("not so: %s", #condition))
#define EQUAL(value, wanted) expect_equal(__FILE__, __LINE__, #value, value, wanted)
#define NEAR(value, wanted, tolerance)                                                             \
    expect_near(__FILE__, __LINE__, #value, value, wanted, tolerance)
#define SAME_FLOATS(values, wanted, count)                                                         \
    expect_floats(__FILE__, __LINE__, #values, values, wanted, count)
#define OK(call) expect_code(__FILE__, __LINE__, #call, call, 0, "")

/* The call fails with this code, and its message holds `words`. */
#define REFUSED(code, words, call) expect_code(__FILE__, __LINE__, #call, call, code, words)

/* ---- Servers and clients ---- */

#define MAX_DAEMONS 12

/* Starts `count` more daemons, which lie side by side. */
support_daemon *start_daemons(unsigned count, const char *const *arguments);
const char *server_list(const support_daemon *daemons, unsigned count);

/* Stops it with the signal, and starts it again. */
void restart_daemon(support_daemon *daemon, int signal);

/* Runs a CHILD on the test's device, in a new process. There is one at a time. */
pid_t start_child(const char *name);
int reap_child(int signal);

/* Zeroed memory that a test and its children all see. */
#define SHARED_BYTES 4096
void *shared_memory(void);

/* What is left zero becomes the test's device, a local server in its folder, and small budgets. */
psd_options complete_options(psd_options options);
int try_open_client(psd_options options, psd_client **client);
psd_client *open_client(psd_options options);
int close_client(psd_client *client);
void abandon_client(psd_client *client);

#define OPEN_CLIENT(...) open_client((psd_options){.size = sizeof(psd_options), __VA_ARGS__})
#define TRY_OPEN_CLIENT(...)                                                                       \
    try_open_client((psd_options){.size = sizeof(psd_options), __VA_ARGS__}, &(psd_client *){NULL})

/* ---- Memory ---- */

/* Zeroed. */
void *host_memory(size_t bytes);
#define NEW(type, count) ((type *)host_memory((count) * sizeof(type)))

/* Lets a long test give back the host memory of each round. */
size_t memory_mark(void);
void release_memory_since(size_t mark);

/* These last until their client is closed. */
void *device_memory(psd_client *client, size_t bytes);
void *to_device(psd_client *client, const void *from, size_t bytes);
void *to_host(psd_client *client, const void *from, size_t bytes);

/* ---- Tables, and whole steps on unpooled keys in host memory ---- */

typedef struct test_table {
    psd_client *client;
    psd_table *handle;
    uint32_t width, state_width;
} test_table;

/* The optimizer's defaults, and weights that start uniform in (-1, 1). */
psd_table_spec spec_of(psd_optimizer_kind kind, uint32_t width);

/* Rows start at zero and a push adds its gradient's negative, so small integers stay exact. */
psd_table_spec counter_spec(uint32_t width);

test_table open_table(psd_client *client, const char *name, psd_table_spec spec);
test_table existing_table(psd_client *client, const char *name);

uint64_t *key_range(uint64_t first, size_t count);

/* Those of the keys below `end` that a rank owns. */
uint64_t *keys_of_rank(psd_client *client, size_t end, uint32_t rank, uint32_t ranks,
                       size_t *count);

float *filled(size_t count, float value);
float *random_floats(size_t count, uint64_t seed);

psd_batch batch_of(const psd_slot *slots, size_t count);
psd_ticket prefetch(test_table table, psd_batch batch);
psd_ticket prefetch_keys(test_table table, const uint64_t *keys, size_t count);

/* For tickets of one slot. */
float *pull_ticket(test_table table, psd_ticket ticket, size_t bags);
int try_push_ticket(test_table table, psd_ticket ticket, const float *gradients, size_t bags);

float *pull_keys(test_table table, const uint64_t *keys, size_t count);
float *evaluate_keys(test_table table, const uint64_t *keys, size_t count);
int try_push_keys(test_table table, const uint64_t *keys, size_t count, const float *gradients);
#define PUSH_KEYS(...) OK(try_push_keys(__VA_ARGS__))

typedef struct test_rows {
    float *weights, *state;
    bool *found;
} test_rows;

test_rows get_rows(test_table table, const uint64_t *keys, size_t count);
uint64_t digest_of(test_table table);
uint64_t row_count(test_table table);
psd_stats stats_of(test_table table);

/* What a scan gives. A row is its weights and then its state. */
typedef struct test_dump {
    size_t count, row_floats;
    uint64_t *keys;
    float *rows;
} test_dump;

test_dump dump_of(test_table table);
const float *dumped_row(test_dump dump, uint64_t key);

#endif
