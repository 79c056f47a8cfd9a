/* Keys, permissions and limits, on servers that listen on this machine's loopback. */
#include <poll.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <unistd.h>

#include "proto/address.h"
#include "proto/link.h"
#include "tests/server/harness.h"

static char *key_file(const rig *r, psd_role role, support_path path)
{
    return support_format(path, "%s/%s.key", r->folder, psd_role_name(role));
}

static void start_tcp(rig *r)
{
    r->nodes->options.listen = "127.0.0.1:0";
    node_start(r->nodes);
    support_format(r->servers, "%s", psd_server_address(r->nodes->server));
}

static void a_key_allows_what_its_role_does(void **state)
{
    rig *r = *state;
    node *n = r->nodes;
    support_path keys[PSD_ROLE_ADMIN + 1];
    support_path all;
    for (psd_role role = PSD_ROLE_NONE; role <= PSD_ROLE_ADMIN; role++)
        assert_ok(psd_admin_keygen(role ? role : PSD_ROLE_ADMIN, key_file(r, role, keys[role])));
    assert_code(psd_admin_keygen(PSD_ROLE_READ, keys[1]), PSD_EEXIST);
    rig_plan(r, 1);
    n->options.listen = "127.0.0.1:0";
    assert_fails(psd_server_check(&n->options), PSD_EINVAL, "--insecure");
    n->options.key_file = support_format(all, "%s,%s,%s", keys[1], keys[2], keys[3]);
    start_tcp(r);

    psd_options options = options_for(r);
    psd_client *client;
    assert_fails(psd_open(&options, &client), PSD_EDENIED, "key file");
    options.key_file = keys[PSD_ROLE_NONE]; /* one that the server lacks */
    assert_fails(psd_open(&options, &client), PSD_EDENIED, "share no key");
    options.key_file = keys[PSD_ROLE_READ];
    assert_fails(psd_open(&options, &client), PSD_EDENIED, "read-write");
    options.key_file = keys[PSD_ROLE_WRITE];
    client = open_client(options);
    assert_ok(set_rows(open_table(client, "t"), 0, 100000, 1));
    assert_ok(psd_checkpoint(client, "one"));
    assert_ok(psd_checkpoint_restore(client, "one"));
    assert_ok(psd_close(client));

    for (psd_role role = PSD_ROLE_READ; role <= PSD_ROLE_ADMIN; role++) {
        psd_admin *admin;
        options.key_file = keys[role];
        assert_ok(psd_admin_open(&options, &admin));
        assert_code(psd_admin_restore(admin, "one"), role == PSD_ROLE_ADMIN ? 0 : PSD_EDENIED);
        psd_admin_close(admin);
    }
    options.key_file = keys[PSD_ROLE_READ];
    options.mode = PSD_MODE_READ_ONLY;
    client = open_client(options);
    psd_table *table = open_table(client, "t");
    assert_rows(table, 0, 100000, 1);
    digest_of(table);
    n->options.key_file = keys[PSD_ROLE_ADMIN];
    assert_ok(psd_server_reload(n->server, &n->options));
    assert_soon(psd_server_connections(n->server) == 0);
    assert_code(psd_digest(table, NULL, NULL), PSD_EDENIED);
    assert_ok(psd_close(client));
}

static void a_client_with_a_key_refuses_a_server_without(void **state)
{
    rig *r = *state;
    support_path key;
    rig_plan(r, 1);
    r->nodes->options.insecure = true;
    start_tcp(r);
    psd_options options = options_for(r);
    psd_client *client;
    assert_ok(psd_close(open_client(options)));
    options.key_file = key_file(r, PSD_ROLE_WRITE, key);
    assert_ok(psd_admin_keygen(PSD_ROLE_WRITE, key));
    assert_fails(psd_open(&options, &client), PSD_EDENIED, "TLS");
}

static mode_t mode_of(const char *path)
{
    struct stat status;
    assert_int_equal(stat(path, &status), 0);
    return status.st_mode & 0777;
}

static void files_are_closed_to_others_whatever_the_umask(void **state)
{
    mode_t before = umask(0);
    rig *r = rig_start(*state, 1);
    support_path path;
    psd_client *client = open_client(options_for(r));
    open_table(client, "t");
    assert_ok(psd_close(client));
    umask(before);
    assert_int_equal(mode_of(psd_address_path(r->nodes->address)), 0660);
    assert_int_equal(mode_of(r->nodes->data), 0700);
    assert_int_equal(find_files(r->nodes->checkpoints, ".part", path), 1);
    assert_int_equal(mode_of(path), 0600);
}

static int connect_to(const rig *r)
{
    int fd;
    assert_ok(psd_address_connect(r->nodes->address, NULL, NULL, &fd));
    return fd;
}

static void assert_hung_up(int fd)
{
    struct pollfd wait = {fd, POLLRDHUP, 0};
    assert_int_equal(poll(&wait, 1, 20000), 1);
    close(fd);
}

static void silent_oversized_and_surplus_connections_are_closed(void **state)
{
    rig *r = *state;
    rig_plan(r, 1);
    r->nodes->options.handshake_ms = 500;
    r->nodes->options.max_connections = 2;
    node_start(r->nodes);
    assert_hung_up(connect_to(r));
    const psd_prefix huge = {"PSD", PSD_WIRE_VERSION, PSD_OP__HELLO, 0, 1 << 20};
    int fd = connect_to(r);
    assert_int_equal(send(fd, &huge, sizeof huge, MSG_NOSIGNAL), sizeof huge);
    assert_hung_up(fd);
    assert_int_equal(node_stats(r->nodes).refused_connections, 2);

    psd_admin *admins[] = {open_admin(r), open_admin(r), NULL};
    psd_options options = options_for(r);
    assert_fails(psd_admin_open(&options, &admins[2]), PSD_EFULL, "max_connections");
    psd_admin_close(admins[0]);
    assert_soon(psd_server_connections(r->nodes->server) == 1);
    psd_admin_close(open_admin(r));
    psd_admin_close(admins[1]);
}

static void a_client_that_never_reads_stalls_only_itself(void **state)
{
    rig *r = *state;
    rig_plan(r, 1);
    r->nodes->options.threads = 1;
    node_start(r->nodes);
    const psd_prefix hello = {"PSD", PSD_WIRE_VERSION, PSD_OP__HELLO, 0, 0};
    int fd = connect_to(r);
    size_t sent = 0;
    while (poll(&(struct pollfd){fd, POLLOUT, 0}, 1, 300) == 1) {
        sent += send(fd, &hello, sizeof hello, MSG_NOSIGNAL) > 0;
        assert_true(sent < 1000000);
    }
    psd_client *client = open_client(options_for(r));
    assert_ok(set_rows(open_table(client, "t"), 0, 1000, 1));
    assert_ok(psd_close(client));
    close(fd);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        RIG_TEST(a_key_allows_what_its_role_does),
        RIG_TEST(a_client_with_a_key_refuses_a_server_without),
        RIG_TEST(files_are_closed_to_others_whatever_the_umask),
        RIG_TEST(silent_oversized_and_surplus_connections_are_closed),
        RIG_TEST(a_client_that_never_reads_stalls_only_itself),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
