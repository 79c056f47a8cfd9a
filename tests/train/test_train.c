/* psd-train as users run it, against two psd processes, on each backend.
 *
 *   PSD_TEST_DEVICE   cpu or cuda:N; by default both, skipping CUDA where there is none
 *   PSD_TEST_DATA     the folder of census-train.csv.gz and census-test.csv.gz
 *
 * An argument is a pattern for the tests to run. */
#include <jansson.h>
#include <math.h>
#include <psd.h>
#include <setjmp.h>
#include <signal.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include <cmocka.h>

#include "support/process.h"
#include "support/random.h"

#define EXAMPLES 3000
#define STEPS_PER_PASS 47
#define CLICKS "--format slots --batch 64 --train clicks "
#define SMALL_CACHES "--device-cache 600K --host-cache 400K "

static support_path folder, servers;
static const char *device;
static char output[1 << 16]; /* of the last run */

/* Starts psd-train in the folder, on a job of this device. `arguments` are the shell's. */
static pid_t start(const char *job, const char *arguments)
{
    support_path program, log;
    char *command;
    assert_true(asprintf(&command,
                         "cd \"$1\" && exec \"$0\" -s \"$2\" --device %s --job %s-%s %s >json",
                         device, job, device, arguments) > 0);
    unlink(support_format(log, "%s/log", folder));
    const char *argv[] = {"sh",   "-c",    command, support_program(program, "psd-train"),
                          folder, servers, NULL};
    pid_t pid = support_spawn(argv, log);
    free(command);
    assert_true(pid > 0);
    return pid;
}

static FILE *open_file(const char *name, const char *mode)
{
    support_path path;
    FILE *file = fopen(support_format(path, "%s/%s", folder, name), mode);
    assert_non_null(file);
    return file;
}

static void write_file(const char *name, const char *text)
{
    FILE *file = open_file(name, "w");
    fputs(text, file);
    assert_int_equal(fclose(file), 0);
}

static void finish(pid_t pid, int signal, int expected_status, const char *expected_text)
{
    int status = support_reap(pid, signal);
    FILE *log = open_file("log", "r");
    output[fread(output, 1, sizeof output - 1, log)] = 0;
    fclose(log);
    if (status != expected_status || !strstr(output, expected_text)) {
        fputs(output, stderr);
        fail_msg("expected status %d and \"%s\", but got status %d and the above", expected_status,
                 expected_text, status);
    }
}

static void refused(const char *job, const char *arguments, int status, const char *text)
{
    finish(start(job, arguments), 0, status, text);
}

static json_t *result; /* of the last successful run */

__attribute__((format(printf, 2, 3))) static void train(const char *job, const char *format, ...)
{
    char arguments[4096] = "--json ";
    va_list list;
    va_start(list, format);
    vsnprintf(arguments + strlen(arguments), sizeof arguments - sizeof "--json ", format, list);
    va_end(list);
    finish(start(job, arguments), 0, 0, device);
    FILE *file = open_file("json", "r");
    json_decref(result);
    result = json_loadf(file, 0, NULL);
    fclose(file);
    assert_non_null(result);
}

static double number(const json_t *object, const char *name)
{
    assert_true(json_is_number(json_object_get(object, name)));
    return json_number_value(json_object_get(object, name));
}

static void assert_all_four_swaps(const char *table)
{
    const json_t *stats = json_object_get(json_object_get(result, "tables"), table);
    assert_true(number(stats, "host_to_device_rows") > 0);
    assert_true(number(stats, "device_to_host_rows") > 0);
    assert_true(number(stats, "server_to_host_rows") > 0);
    assert_true(number(stats, "host_to_server_rows") > 0);
}

static int open_reader(const char *address, const char *job, psd_client **client)
{
    support_path name;
    psd_options options = {.size = sizeof options,
                           .servers = address,
                           .job = support_format(name, "%s-%s", job, device),
                           .device = "cpu",
                           .mode = PSD_MODE_READ_ONLY};
    return psd_open(&options, client);
}

static psd_table *open_table(psd_client *client, const char *name)
{
    psd_table *table;
    assert_int_equal(psd_table_open(client, name, NULL, &table), 0);
    return table;
}

/* Of all the tables in the job's last checkpoint. */
static uint64_t digest_at(const char *address, const char *job)
{
    static const char *const names[] = {"bias", "linear", "factors", "ctr"};
    psd_client *client;
    uint64_t all = 0, tables = 0, digest, rows;
    assert_int_equal(open_reader(address, job, &client), 0);
    for (size_t i = 0; i < sizeof names / sizeof *names; i++) {
        psd_table *table;
        if (psd_table_open(client, names[i], NULL, &table) == 0) {
            assert_int_equal(psd_digest(table, &digest, &rows), 0);
            all = support_mix(all ^ digest);
            tables += rows > 0;
        }
    }
    assert_true(tables >= 2);
    assert_int_equal(psd_close(client), 0);
    return all;
}

static uint64_t digest(const char *job)
{
    return digest_at(servers, job);
}

/* The step of the job's last checkpoint, or 0. */
static uint64_t saved_step(const char *job)
{
    psd_client *client;
    uint64_t step = 0;
    if (open_reader(servers, job, &client) == 0) {
        assert_int_equal(psd_last_step(client, &step, NULL, NULL), 0);
        assert_int_equal(psd_close(client), 0);
    }
    return step;
}

static void await_step(const char *job, uint64_t step)
{
    for (double deadline = support_seconds() + 120; saved_step(job) < step;) {
        assert_true(support_seconds() < deadline);
        support_sleep_us(20000);
    }
}

/* Slots 1 and 2 hold keys 1 to 4 and 5 to 8, and a click is when just one of the two is odd, which
 * no linear model can tell. Slot 3 holds up to six rare keys, which are noise. Line `bad`, unless
 * it is 0, has no label. */
static void write_clicks(const char *name, uint64_t seed, int bad)
{
    FILE *file = open_file(name, "w");
    for (int line = 1; line <= EXAMPLES; line++) {
        int a = (int)support_between(&seed, 1, 4), b = (int)support_between(&seed, 5, 8);
        fprintf(file, "click:%s 1:%d 2:%d", line == bad ? "?" : (a + b) % 2 ? "1" : "0", a, b);
        for (uint64_t n = support_between(&seed, 0, 6); n > 0; n--)
            fprintf(file, " 3:%d", (int)support_between(&seed, 100, 20000));
        fputc('\n', file);
    }
    assert_int_equal(fclose(file), 0);
}

static void find_census(void)
{
    const char *data = getenv("PSD_TEST_DATA");
    support_path path;
    if (!data || access(support_format(path, "%s/census-train.csv.gz", data), R_OK)) {
        print_message(
            "Skipping the census results: PSD_TEST_DATA names no folder with that data\n");
        skip();
    }
    char *absolute = realpath(data, NULL);
    setenv("CENSUS", absolute, 1);
    free(absolute);
}

#define CENSUS                                                                                     \
    "--train \"$CENSUS\"/census-train.csv.gz --test \"$CENSUS\"/census-test.csv.gz --epochs 2 "    \
    "--seed 1 "

static void census(const char *model, const char *settings, double auc, double logloss,
                   double within)
{
    support_path job;
    find_census();
    train(support_format(job, "census-%s", model), CENSUS "--format csv --batch 256 --model %s %s",
          model, settings);
    print_message("AUC %.5f, log-loss %.5f\n", number(result, "auc"), number(result, "logloss"));
    assert_float_equal(number(result, "auc"), auc, within);
    assert_float_equal(number(result, "logloss"), logloss, within);
    assert_int_equal(number(result, "test_examples"), 16281);
    assert_all_four_swaps("linear");

    psd_client *client;
    uint64_t unused, rows;
    assert_int_equal(open_reader(servers, job, &client), 0);
    assert_int_equal(psd_digest(open_table(client, "linear"), &unused, &rows), 0);
    assert_int_equal(rows, 22141);
    assert_int_equal(psd_close(client), 0);
}

/* The reference results come from an independent float64 program. */
static void lr_reaches_the_census_reference(void **state)
{
    (void)state;
    census("lr", "--rate 0.1 --device-cache 1M --host-cache 512K", 0.91827, 0.29852, 0.0002);
}

static void fm_reaches_the_census_reference(void **state)
{
    (void)state;
    census("fm", "--rate 0.05 --device-cache 2M --host-cache 1M", 0.9196, 0.2917, 0.002);
    assert_all_four_swaps("factors");
}

/* On a GPU, the first worker has it and the others use the CPU. */
static void four_workers_come_close_to_one(void **state)
{
    (void)state;
    static const char *const modes[] = {"shared", "direct", "synchronous"};
#ifdef __SANITIZE_THREAD__
    print_message("Skipping the workers' census results: the next test has the same threads\n");
    skip();
#endif
    find_census();
    for (size_t i = 0; i < sizeof modes / sizeof *modes; i++) {
        bool gpu = strcmp(device, "cpu") != 0;
        train(modes[i], CENSUS "--model lr --rate 0.1 --batch %d --workers 4 --mode %s %s %s",
              i < 2 ? 256 : 128, modes[i], gpu ? "--devices" : "", gpu ? device : "");
        print_message("%s: AUC %.5f\n", modes[i], number(result, "auc"));
        assert_float_equal(number(result, "auc"), 0.91827, 0.005);
        assert_int_equal(number(json_array_get(json_object_get(result, "passes"), 1), "examples"),
                         32561);
    }
}

static void workers_repeat_resume_and_match_one_trainer(void **state)
{
    (void)state;
    train("alone", CLICKS "--test unseen --model ctr");
    double logloss = number(result, "logloss");
    train("on-servers", CLICKS "--test unseen --model ctr --mode direct");
    assert_float_equal(number(result, "logloss"), logloss, 1e-5);

    train("three", CLICKS "--workers 3 --epochs 2");
    assert_int_equal(number(result, "steps"), 2 * (STEPS_PER_PASS / 3 + 1));
    train("three-resumed", CLICKS "--workers 3 --lookahead 0 --checkpoint-every 5");
    train("three-resumed", CLICKS "--workers 3 --epochs 2 --resume");
    assert_int_equal(digest_at(servers, "three-resumed"), digest_at(servers, "three"));
    train("loose", CLICKS "--test unseen --workers 2 --mode shared --model lr");
    assert_true(number(result, "steps") < STEPS_PER_PASS);
    refused("two", CLICKS "--workers 2 --mode exclusive", 2, "one worker");
    refused("two", CLICKS "--workers 2 --staleness 2", 2, "--mode shared");
}

static void vectors_learn_what_a_linear_model_cannot(void **state)
{
    (void)state;
    train("xor-lr", CLICKS "--test unseen --ignore 3 --epochs 2 --rate 0.2 --model lr");
    assert_true(number(result, "auc") < 0.7);
    train("xor-fm", CLICKS "--test unseen --ignore 3 --epochs 2 --rate 0.2 --model fm --width 37");
    assert_true(number(result, "auc") > 0.99 && number(result, "logloss") < 0.1);
    train("xor-ctr", CLICKS "--test unseen --ignore 3 --epochs 6 --rate 1 --model ctr");
    assert_true(number(result, "auc") > 0.99 && number(result, "logloss") < 0.1);
}

static void ctr_rows_count_shows_and_clicks_in_their_slots(void **state)
{
    (void)state;
    write_file("counts", "click:1 40:7 40:7 41:8 41:0\nclick:0 40:7\nclick:0 42:9\n");
    train("counts", "--train counts --format slots --model ctr --width 2 --batch 3 --rate 0.1");

    /* Every logit was 0, so a key's weight moves by the rate times its mean of label - 1/2. */
    const uint64_t keys[] = {7, 8, 9};
    const float expected[][4] = {{3, 2, 0.1F / 6, 40}, {1, 1, 0.05F, 41}, {1, 0, -0.05F, 42}};
    float rows[3][5], row_state[3][5];
    psd_client *client;
    assert_int_equal(open_reader(servers, "counts", &client), 0);
    assert_int_equal(psd_get(open_table(client, "ctr"), keys, 3, *rows, *row_state, NULL), 0);
    assert_int_equal(psd_close(client), 0);
    for (size_t i = 0; i < 3; i++) {
        for (size_t k = 0; k < 3; k++)
            assert_true(fabs((double)rows[i][k] - expected[i][k]) <= 1e-6);
        assert_true(row_state[i][0] == expected[i][3]);
    }
}

static void scores_are_those_of_the_saved_weights(void **state)
{
    (void)state;
    write_file("two", "click:1 1:1\nclick:0 1:2\n");
    write_file("five", "click:1 1:1\nclick:0 1:2\nclick:1 1:3\nclick:0 1:4\nclick:0 1:1\n");

    /* Adagrad's first step is the rate: the logits are 1, -1, 0, 0 and 1. */
    train("scores", "--train two --test five --format slots --model lr --rate 1");
    double logloss = (2 * log(1 + exp(-1)) + 2 * log(2) + log(1 + exp(1))) / 5;
    for (int run = 0; run < 2; run++) {
        assert_float_equal(number(result, "auc"), (2.5 + 1.5) / 6, 1e-6);
        assert_float_equal(number(result, "logloss"), logloss, 1e-6);
        if (run == 0)
            train("scores", "--test five --format slots --model lr --batch 2");
    }
    assert_int_equal(number(result, "steps"), 1);
}

static void caches_lookahead_and_servers_leave_the_model_the_same(void **state)
{
    (void)state;
    static const char *const models[][2] = {{"fm", "factors"}, {"ctr", "ctr"}};
    for (size_t i = 0; i < 2; i++) {
        const char *model = models[i][0];
        support_path job, local;
        train(support_format(job, "same-%s", model),
              CLICKS "--epochs 2 --model %s --test unseen --lookahead 8 " SMALL_CACHES, model);
        assert_all_four_swaps(models[i][1]);
        train(job, CLICKS "--epochs 2 --model %s --lookahead 0 -s local:local", model);
        assert_true(json_is_null(json_object_get(result, "auc")));
        assert_int_equal(digest_at(support_format(local, "local:%s/local", folder), job),
                         digest(job));
    }
    train("other-seed", CLICKS "--epochs 2 --seed 5");
    assert_int_not_equal(digest("other-seed"), digest("same-fm"));
    refused("same-fm", "--test unseen --format slots --model lr", 1, "with --model fm");
}

/* Finishes the job, and checks it against a run that was never stopped. */
static void assert_resumes_exactly(const char *job, const char *settings)
{
    support_path whole;
    const int epochs = (int)(saved_step(job) / STEPS_PER_PASS) + 2;
    train(job, CLICKS "--resume --epochs %d %s", epochs, settings);
    assert_non_null(strstr(output, "resuming after step"));
    json_t *resumed = json_incref(json_object_get(result, "passes"));
    train(support_format(whole, "%s-whole", job), CLICKS "--epochs %d %s", epochs, settings);
    assert_int_equal(number(result, "steps"), epochs * STEPS_PER_PASS);
    assert_int_equal(digest(job), digest(whole));

    const json_t *cut = json_array_get(resumed, 0);
    const json_t *uncut =
        json_array_get(json_object_get(result, "passes"), number(cut, "epoch") - 1);
    assert_true(number(cut, "train_logloss") == number(uncut, "train_logloss"));
    json_decref(resumed);
}

static void a_killed_run_resumes_bit_for_bit(void **state)
{
    (void)state;
    pid_t pid = start("killed", CLICKS "--epochs 1000000 --checkpoint-every 20 " SMALL_CACHES);
    await_step("killed", 60);
    finish(pid, SIGKILL, 128 + SIGKILL, "training");
    assert_int_equal(saved_step("killed") % 20, 0);
    assert_resumes_exactly("killed", "");
}

static void sigterm_saves_the_job(void **state)
{
    (void)state;
    pid_t pid =
        start("stopped", CLICKS "--epochs 1000000 --checkpoint-every 20 --model ctr --resume");
    await_step("stopped", 20);
    finish(pid, SIGTERM, 128 + SIGTERM, "saved step");
    assert_int_equal(saved_step("stopped"), strtoull(strstr(output, "saved step") + 10, NULL, 10));
    assert_resumes_exactly("stopped", "--model ctr");
}

static void a_bad_line_loses_no_work(void **state)
{
    (void)state;
    write_clicks("damaged", 1, 1000);
    refused("mended", CLICKS "--train damaged --lookahead 8", 1, "damaged:1000: the label");
    assert_int_equal(saved_step("mended"), 999 / 64);
    assert_resumes_exactly("mended", "");
}

static void a_trained_job_goes_on_only_as_asked(void **state)
{
    (void)state;
    train("used", CLICKS "--epochs 2 --model lr");
    const uint64_t before = digest("used");
    refused("used", CLICKS "--model lr", 1, "trained up to step 94 already");
    refused("used", CLICKS "--resume --epochs 2", 1, "with --model lr");
    refused("used", CLICKS "--resume --epochs 2 --model lr --seed 3", 1, "seed");
    refused("used", CLICKS "--resume --epochs 2 --model lr --batch 32", 1, "with --batch 64");
    refused("used", CLICKS "--resume --epochs 2 --model lr --ignore 3", 1, "--ignore");
    refused("used", CLICKS "--resume --epochs 1 --model lr", 1, "the job is in pass 2");
    refused("used", CLICKS "--resume --epochs 3 --model lr --train unseen", 1, "are not those");
    train("used", CLICKS "--resume --epochs 2 --model lr");
    assert_int_equal(digest("used"), before);

    train("used", CLICKS "--warm-start --model lr --rate 0.01");
    assert_int_equal(number(result, "steps"), 3 * STEPS_PER_PASS);
    train("used-whole", CLICKS "--epochs 3 --model lr");
    assert_int_not_equal(digest("used"), digest("used-whole"));
    train("warm", CLICKS "--epochs 2 --model lr");
    train("warm", CLICKS "--warm-start --model lr --train - <clicks");
    assert_int_equal(digest("warm"), digest("used-whole"));
}

static void mistakes_are_named(void **state)
{
    (void)state;
    write_file("ab.csv", "label,a,b\n1,x,y\n");
    write_file("a.csv", "label,a\n");
    refused("none", "--train ab.csv --test a.csv", 1, "a.csv has no column \"b\"");
    refused("none", "--train a.csv", 1, "a.csv has no examples");
    refused("none", "--train absent.csv", 1, "absent.csv: No such file");
    refused("none", "--train ab.csv --device-cache 1X", 2, "--device-cache is \"1X\"");
    refused("none", "--train ab.csv --batch 0", 2, "--batch is \"0\"");
    refused("none", "--train ab.csv --model svm", 2, "must be lr, fm or ctr");
    refused("none", "--train ab.csv --device abacus", 1, "abacus");
    refused("none", CLICKS "--device-cache 1K", 1, "budget");
    refused("none", CLICKS "--rate 1e30", 1, "diverged");
    assert_int_equal(saved_step("none"), 0);
}

static bool has_device(void)
{
    psd_client *client;
    psd_options options = {.size = sizeof options, .servers = servers, .device = device};
    int rc = psd_open(&options, &client);
    if (rc == 0)
        psd_abandon(client);
    return rc != PSD_EDEVICE;
}

static int write_files(void **state)
{
    (void)state;
    write_clicks("clicks", 1, 0);
    write_clicks("unseen", 2, 0);
    return 0;
}

static int run_on(const char *name, bool optional)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(lr_reaches_the_census_reference),
        cmocka_unit_test(fm_reaches_the_census_reference),
        cmocka_unit_test(four_workers_come_close_to_one),
        cmocka_unit_test(workers_repeat_resume_and_match_one_trainer),
        cmocka_unit_test(vectors_learn_what_a_linear_model_cannot),
        cmocka_unit_test(ctr_rows_count_shows_and_clicks_in_their_slots),
        cmocka_unit_test(scores_are_those_of_the_saved_weights),
        cmocka_unit_test(caches_lookahead_and_servers_leave_the_model_the_same),
        cmocka_unit_test(a_killed_run_resumes_bit_for_bit),
        cmocka_unit_test(sigterm_saves_the_job),
        cmocka_unit_test(a_bad_line_loses_no_work),
        cmocka_unit_test(a_trained_job_goes_on_only_as_asked),
        cmocka_unit_test(mistakes_are_named),
    };
    device = name;
    if (optional && !has_device()) {
        print_message("Skipping psd-train on CUDA: %s\n", psd_last_error());
        return 0;
    }
    print_message("On %s\n", device);
    return cmocka_run_group_tests_name(device, tests, write_files, NULL);
}

int main(int argc, char **argv)
{
    if (argc > 1)
        cmocka_set_test_filter(argv[1]);
    if (!support_folder_create(folder))
        return 1;
    support_daemon daemons[2];
    int failed = 0;
    for (unsigned i = 0; i < 2; i++) {
        support_daemon_init(&daemons[i], folder, i, false);
        failed |= !support_daemon_start(&daemons[i]);
    }
    support_server_list(servers, daemons, 2);
    const char *chosen = getenv("PSD_TEST_DEVICE");
    if (!failed) {
        failed |= run_on(chosen ? chosen : "cpu", false);
        failed |= chosen ? 0 : run_on("cuda:0", true);
    }
    for (unsigned i = 0; i < 2; i++)
        failed |= support_daemon_stop(&daemons[i], SIGTERM);
    json_decref(result);
    support_folder_remove(folder);
    return failed != 0;
}
