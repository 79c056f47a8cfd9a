/* Real daemons and trainers that stop, freeze, die, fill up or lose their files. */
#include <glob.h>
#include <pthread.h>
#include <stdatomic.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

#include "tests/library/counting.h"

enum { SAVED_STEP = 13, SHORT_TIMEOUT_MS = 400 };

/* A job that is saved at SAVED_STEP, and whose servers hold the step after it. */
static test_table running_job(psd_options options)
{
    test_table table = counting_table(open_client(options));
    for (uint64_t step = 1; step <= SAVED_STEP + 1; step++) {
        count_step(table, step);
        if (step == SAVED_STEP)
            OK(psd_checkpoint(table.client, NULL));
    }
    OK(psd_flush(table.handle));
    return table;
}

typedef struct trainer {
    test_table table;
    atomic_uint_fast64_t step;
    atomic_bool stop;
    int code;
    support_path failure;
} trainer;

static void *train_until_stopped(void *context)
{
    trainer *self = context;
    while (!self->stop && !(self->code = try_count_step(self->table, self->step + 1)))
        self->step++;
    support_format(self->failure, "%.500s", psd_last_error());
    self->stop = true;
    return NULL;
}

/* Writes are under way when the servers stop, so some are sent again. None may count twice. */
TEST(clean_restarts_of_servers_are_invisible_to_a_trainer)
{
    support_daemon *daemons = start_daemons(2, NULL);
    trainer running = {.table = counting_table(OPEN_CLIENT(.servers = server_list(daemons, 2)))};
    pthread_t thread;
    bool restarted = true;
    EQUAL(pthread_create(&thread, NULL, train_until_stopped, &running), 0);
    for (size_t round = 0; round < 4 && restarted; round++) {
        for (uint64_t until = running.step + 2; running.step < until && !running.stop;)
            support_sleep_us(500);
        restarted = !support_daemon_stop(&daemons[round % 2], SIGTERM) &&
                    support_daemon_start(&daemons[round % 2]);
    }
    running.stop = true;
    pthread_join(thread, NULL);
    EXPECT(restarted);
    if (running.code)
        FAIL("the trainer failed: %s", running.failure);
    count_step(running.table, running.step + 1);
    OK(close_client(running.table.client));
    expect_step(counting_table(OPEN_CLIENT(.servers = server_list(daemons, 2))), running.step + 1);
}

TEST(a_killed_server_sends_the_whole_job_back_to_its_checkpoint)
{
    support_daemon *daemons = start_daemons(2, NULL);
    for (size_t victim = 0; victim < 2; victim++) {
        doing("killing server %zu", victim);
        psd_options options = {.servers = server_list(daemons, 2), .job = victim ? "b" : "a"};
        test_table table = running_job(options);
        psd_ticket open = prefetch_keys(table, key_range(KEYS - 1, 1), 1);
        restart_daemon(&daemons[victim], SIGKILL);
        REFUSED(PSD_ESTALE, daemons[victim].address, try_count_step(table, SAVED_STEP + 2));
        REFUSED(PSD_ESTALE, "step 13", psd_flush(table.handle));
        /* Or its keys could never be freed. */
        OK(psd_release(table.handle, open));
        REFUSED(PSD_ESTALE, "", close_client(table.client));
        table = counting_table(open_client(options));
        expect_step(table, SAVED_STEP);
        count_step(table, SAVED_STEP + 1);
        OK(close_client(table.client));
    }
}

static void await_stop(pid_t pid)
{
    int status = 0;
    EXPECT(waitpid(pid, &status, WUNTRACED) == pid && WIFSTOPPED(status));
}

static void freeze(pid_t pid)
{
    kill(pid, SIGSTOP);
    await_stop(pid);
}

static void expect_lost_server(test_table table, const support_daemon *daemon)
{
    int code = try_count_step(table, SAVED_STEP + 2);
    REFUSED(code == PSD_ENETWORK ? code : PSD_ETIMEDOUT, daemon->address, code);
}

TEST(a_dead_or_frozen_server_ends_in_an_error_that_names_it)
{
    support_daemon *daemons = start_daemons(2, NULL);
    psd_options options = {.servers = server_list(daemons, 2)};
    abandon_client(running_job(options).client);
    options.timeout_ms = SHORT_TIMEOUT_MS;
    for (int dead = 0; dead < 2; dead++) {
        doing(dead ? "a dead server" : "a frozen server");
        test_table table = counting_table(open_client(options));
        PUSH_KEYS(table, key_range(0, PART), PART, filled(PART, 1));
        if (dead)
            support_daemon_stop(&daemons[1], SIGKILL);
        else
            freeze(daemons[1].pid);
        expect_lost_server(table, &daemons[1]);
        EXPECT(close_client(table.client) < 0);
        EXPECT(try_open_client(options, &(psd_client *){NULL}) < 0);
        EXPECT(strstr(psd_last_error(), daemons[1].address));
        EXPECT(dead ? support_daemon_start(&daemons[1]) : !kill(daemons[1].pid, SIGCONT));
        table = counting_table(OPEN_CLIENT(.servers = options.servers));
        expect_step(table, SAVED_STEP);
        abandon_client(table.client);
    }
}

static bool flag_is_set(void *flag)
{
    return *(atomic_bool *)flag;
}

CPU_TEST(a_wait_for_a_frozen_server_can_be_interrupted)
{
    static atomic_bool interrupted;
    support_daemon *daemon = start_daemons(1, NULL);
    test_table table = running_job((psd_options){.servers = daemon->address,
                                                 .interrupted = flag_is_set,
                                                 .interrupted_context = &interrupted});
    freeze(daemon->pid);
    interrupted = true;
    REFUSED(PSD_EINTERRUPTED, "", try_count_step(table, SAVED_STEP + 2));
}

static void copy_folder(const char *from, const char *to)
{
    support_folder_remove(to);
    EQUAL(support_reap(support_spawn((const char *[]){"cp", "-a", from, to, NULL}, NULL), 0), 0);
}

CPU_TEST(an_empty_or_stale_data_folder_is_noticed)
{
    support_daemon *daemons = start_daemons(2, NULL);
    psd_options options = {.servers = server_list(daemons, 2), .timeout_ms = 10000};
    support_path stale[2], good;
    support_format(good, "%s/good", work_folder());
    test_table table = counting_table(open_client(options));
    for (uint64_t step = 1; step <= 2; step++) {
        count_step(table, step);
        OK(psd_checkpoint(table.client, NULL));
        for (size_t i = 0; step == 1 && i < 2; i++)
            copy_folder(daemons[i].data_dir,
                        support_format(stale[i], "%s/stale%zu", work_folder(), i));
    }
    for (size_t round = 0; round < 4; round++) {
        support_daemon *victim = &daemons[round / 2];
        doing("server %zu with %s folder", round / 2, round % 2 ? "a stale" : "an empty");
        support_daemon_stop(victim, SIGKILL);
        copy_folder(victim->data_dir, good);
        support_folder_remove(victim->data_dir);
        if (round % 2)
            copy_folder(stale[round / 2], victim->data_dir);
        EXPECT(support_daemon_start(victim));
        EXPECT(try_count_step(table, 3) < 0);
        EXPECT(strstr(psd_last_error(), victim->address));
        abandon_client(table.client);
        EXPECT(try_open_client(options, &(psd_client *){NULL}) < 0);
        EXPECT(strstr(psd_last_error(), victim->address));

        support_daemon_stop(victim, SIGKILL);
        copy_folder(good, victim->data_dir);
        EXPECT(support_daemon_start(victim));
        table = counting_table(open_client(options));
        expect_step(table, 2);
    }
}

CPU_TEST(a_fresh_cluster_starts_from_a_shared_checkpoint_folder)
{
    support_path folder;
    const char *const arguments[] = {"--checkpoint-dir",
                                     support_format(folder, "%s/saved", work_folder()), NULL};
    support_daemon *old = start_daemons(2, arguments);
    abandon_client(running_job((psd_options){.servers = server_list(old, 2)}).client);
    support_daemon_stop(&old[0], SIGKILL);
    support_daemon_stop(&old[1], SIGKILL);
    expect_step(counting_table(OPEN_CLIENT(.servers = server_list(start_daemons(3, arguments), 3))),
                SAVED_STEP);
}

/* The one file of a kind that the daemon has and a copy of its earlier folder lacks. */
static void find_new_file(const support_daemon *daemon, const char *earlier, const char *ending,
                          support_path path)
{
    support_path other;
    glob_t found;
    size_t count = 0;
    EQUAL(glob(support_format(other, "%s/checkpoints/*.%s", daemon->data_dir, ending), 0, NULL,
               &found),
          0);
    for (char **file = found.gl_pathv; *file; file++) {
        if (access(support_format(other, "%s/checkpoints%s", earlier, strrchr(*file, '/')), F_OK)) {
            support_format(path, "%s", *file);
            count++;
        }
    }
    globfree(&found);
    EQUAL(count, 1);
}

typedef enum damage { FLIPPED_BIT, CUT, MISSING } damage;

static void damage_file(const char *path, damage kind)
{
    struct stat status;
    EQUAL(stat(path, &status), 0);
    if (kind != FLIPPED_BIT) {
        EQUAL(kind == CUT ? truncate(path, status.st_size - 1) : unlink(path), 0);
        return;
    }
    FILE *file = fopen(path, "r+e");
    EXPECT(file && !fseek(file, status.st_size / 2, SEEK_SET));
    int byte = fgetc(file);
    EXPECT(!fseek(file, status.st_size / 2, SEEK_SET) && fputc(byte ^ 4, file) >= 0 &&
           !fclose(file));
}

CPU_TEST(a_damaged_checkpoint_is_an_error_and_the_one_before_is_whole)
{
    support_daemon *daemon = start_daemons(1, NULL);
    support_path earlier, good, file;
    test_table table = counting_table(OPEN_CLIENT(.servers = daemon->address));
    count_step(table, 1);
    OK(psd_checkpoint(table.client, "one"));
    copy_folder(daemon->data_dir, support_format(earlier, "%s/earlier", work_folder()));
    count_step(table, 2);
    OK(close_client(table.client));
    support_daemon_stop(daemon, SIGTERM);
    copy_folder(daemon->data_dir, support_format(good, "%s/good", work_folder()));
    for (size_t round = 0; round < 5; round++) {
        const char *ending = round < 3 ? "part" : "commit";
        doing("damage of kind %zu to the %s", round % 3, ending);
        copy_folder(good, daemon->data_dir);
        find_new_file(daemon, earlier, ending, file);
        damage_file(file, (damage)(round % 3));
        EXPECT(support_daemon_start(daemon));
        REFUSED(PSD_ECORRUPT, "", TRY_OPEN_CLIENT(.servers = daemon->address));
        psd_client *reader = OPEN_CLIENT(.servers = daemon->address, .mode = PSD_MODE_READ_ONLY,
                                         .checkpoint = "one");
        expect_step(existing_table(reader, "t"), 1);
        OK(close_client(reader));
        support_daemon_stop(daemon, SIGKILL);
    }
}

typedef struct predecessor {
    support_path server;
    int flush_code, close_code;
} predecessor;

/* Stops itself in the middle of its work, and tries to go on if it is continued. */
CHILD(freezing_trainer)
{
    predecessor *shared = shared_memory();
    test_table table = running_job((psd_options){.servers = shared->server});
    count_step(table, SAVED_STEP + 2);
    raise(SIGSTOP);
    shared->flush_code = psd_flush(table.handle);
    shared->close_code = close_client(table.client);
}

static pid_t start_frozen_trainer(const support_daemon *daemon)
{
    predecessor *shared = shared_memory();
    support_format(shared->server, "%s", daemon->address);
    pid_t pid = start_child("freezing_trainer");
    await_stop(pid);
    return pid;
}

CPU_TEST(a_requeued_job_waits_out_its_dead_predecessor)
{
    support_daemon *daemon = start_daemons(1, NULL);
    start_frozen_trainer(daemon);
    reap_child(SIGKILL);
    expect_step(counting_table(OPEN_CLIENT(.servers = daemon->address)), SAVED_STEP);
}

CPU_TEST(a_trainer_that_was_taken_over_never_writes_again)
{
    support_daemon *daemon = start_daemons(1, (const char *[]){"--lease-timeout", "1s", NULL});
    pid_t frozen = start_frozen_trainer(daemon);
    test_table table = counting_table(OPEN_CLIENT(.servers = daemon->address));
    kill(frozen, SIGCONT);
    EQUAL(reap_child(0), 0);
    const predecessor *shared = shared_memory();
    EXPECT(shared->flush_code == PSD_ESTALE && shared->close_code == PSD_ESTALE);
    expect_step(table, SAVED_STEP);
    count_step(table, SAVED_STEP + 1);
    OK(close_client(table.client));
    expect_step(counting_table(OPEN_CLIENT(.servers = daemon->address)), SAVED_STEP + 1);
}

TEST(a_full_server_refuses_new_rows_keeps_its_own_and_still_saves)
{
    enum { WIDTH = 256, BATCH = 1024, LIMIT_MIB = 32, MAX_STEPS = 2 * LIMIT_MIB };
    const char *arguments[] = {"--max-memory", "32M", NULL};
    support_daemon *daemon = start_daemons(1, arguments);
    test_table neighbour =
        running_job((psd_options){.servers = daemon->address, .job = "neighbour"});
    test_table table =
        open_table(OPEN_CLIENT(.servers = daemon->address), "t", counter_spec(WIDTH));
    OK(psd_table_limit_cache(table.handle, BATCH, BATCH));
    const float *ones = filled(BATCH * WIDTH, -1);
    uint64_t step = 0;
    int code = 0;
    while (!code) {
        EXPECT(step < MAX_STEPS);
        code = try_push_keys(table, key_range(step * BATCH, BATCH), BATCH, ones);
        if (!code)
            OK(psd_step(table.client, ++step, NULL, 0));
    }
    REFUSED(PSD_EFULL, daemon->address, code);
    EXPECT(step > LIMIT_MIB / 2);
    REFUSED(PSD_EFULL, "", psd_checkpoint(table.client, NULL));
    for (uint64_t done = 0; done < step; done++)
        SAME_FLOATS(get_rows(table, key_range(done * BATCH, BATCH), BATCH).weights,
                    filled(BATCH * WIDTH, 1), BATCH * WIDTH);
    doing("another job, which adds no rows");
    count_step(neighbour, SAVED_STEP + 2);
    OK(close_client(neighbour.client));

    doing("with more memory");
    arguments[1] = "128M";
    restart_daemon(daemon, SIGTERM);
    OK(psd_checkpoint(table.client, NULL));
    EQUAL(row_count(table), step * BATCH);
    expect_step(counting_table(OPEN_CLIENT(.servers = daemon->address, .job = "neighbour")),
                SAVED_STEP + 2);
}

TEST(calls_in_a_forked_child_are_refused_and_harm_nothing)
{
    test_table table = running_job((psd_options){0});
    psd_ticket ticket = prefetch_keys(table, key_range(0, PART), PART);
    psd_batch batch = batch_of(NULL, 0);
    pid_t pid = fork();
    if (pid == 0) {
        float weight;
        bool refused =
            psd_prefetch(table.handle, &batch, NULL, &(psd_ticket){0}) == PSD_EFORKED &&
            psd_release(table.handle, ticket) == PSD_EFORKED &&
            psd_get(table.handle, &(uint64_t){0}, 1, &weight, NULL, NULL) == PSD_EFORKED &&
            psd_flush(table.handle) == PSD_EFORKED &&
            psd_step(table.client, SAVED_STEP + 2, NULL, 0) == PSD_EFORKED &&
            psd_checkpoint(table.client, NULL) == PSD_EFORKED &&
            psd_table_drop(table.client, "t") == PSD_EFORKED;
        psd_close(table.client);
        _exit(refused ? EXIT_SUCCESS : EXIT_FAILURE);
    }
    EQUAL(support_reap(pid, 0), EXIT_SUCCESS);
    OK(psd_release(table.handle, ticket));
    count_step(table, SAVED_STEP + 2);
    expect_step(table, SAVED_STEP + 2);
}
