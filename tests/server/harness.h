/* harness.h: servers inside the test's own process, and rows whose values say where they are from.
 */
#ifndef PSD_TESTS_SERVER_HARNESS_H
#define PSD_TESTS_SERVER_HARNESS_H

#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>

#include <cmocka.h>

#include "client/admin.h"
#include "support/process.h"

#define MAX_NODES 8
#define WIDTH 4

#define assert_code(call, code) check_code(call, code, "", __FILE__, __LINE__)
#define assert_ok(call) assert_code(call, 0)
#define assert_fails(call, code, words) check_code(call, code, words, __FILE__, __LINE__)
void check_code(int got, int wanted, const char *words, const char *file, int line);

/* cmocka's assert_float_equal lets NaN and infinity pass for any number. */
#define assert_exactly(value, wanted) check_number(value, wanted, __FILE__, __LINE__)
void check_number(double got, double wanted, const char *file, int line);

typedef struct node {
    psd_server *server;
    psd_server_options options;
    support_path data, checkpoints, address;
} node;

typedef struct rig {
    support_path folder, servers;
    unsigned count, made;
    node nodes[MAX_NODES];
} rig;

/* Fixtures that give a test a rig with no servers. */
int rig_setup(void **state);
int rig_teardown(void **state);
#define RIG_TEST(name) cmocka_unit_test_setup_teardown(name, rig_setup, rig_teardown)

/* Stops the rig's servers, and names as many new ones; rig_start also starts them. */
void rig_plan(rig *r, unsigned count);
rig *rig_start(rig *r, unsigned count);
void node_start(node *n);
void node_stop(node *n);

/* Stops it as a crash would, with no handover image. */
void node_crash(node *n);
psd_server_stats node_stats(const node *n);

psd_options options_for(const rig *r);
psd_client *open_client(psd_options options);
psd_client *open_reader(const rig *r, const char *checkpoint);
psd_admin *open_admin(const rig *r);
psd_table_spec small_spec(void);
psd_table *open_table(psd_client *client, const char *name);

/* Sets keys first up to end to values that depend on the key and the version. */
int set_rows(psd_table *table, uint64_t first, uint64_t end, int version);
void assert_rows(psd_table *table, uint64_t first, uint64_t end, int version);
void assert_absent(psd_table *table, uint64_t first, uint64_t end);

/* One push of the same gradient to each of these keys. */
int push_keys(psd_table *table, const uint64_t *keys, size_t count, float gradient);
uint64_t digest_of(psd_table *table);
uint64_t step_of(psd_client *client);

/* The digest of table "t" in a checkpoint; NULL is the latest. */
uint64_t saved_digest(const rig *r, const char *checkpoint);

/* The number of files whose names end so, and the path of the last by name. `last` may be NULL. */
size_t find_files(const char *folder, const char *suffix, support_path last);
void flip_bit(const char *path, long offset);
void copy_folder(const char *from, const char *to);

/* Waits, for some seconds at most, until the condition holds. */
#define assert_soon(condition)                                                                     \
    for (double give_up = support_seconds() + 20; !(condition); support_sleep_us(2000))            \
    assert_true(support_seconds() < give_up)

#endif
