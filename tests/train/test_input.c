/* How psd-train turns files into batches. */
#include <setjmp.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>
#include <zlib.h>

#include <cmocka.h>
#undef fail

#include "examples/psd-train/feed.h"
#include "support/process.h"
#include "support/random.h"
#include "tests/fuzz/fuzz.h"

static support_path folder, path;
static const format csv = {.kind = FORMAT_CSV}, criteo = {.kind = FORMAT_CRITEO},
                    slots = {.kind = FORMAT_SLOTS};

/* `mode` is zlib's: "wT" writes plain text. */
static void write_bytes(const char *mode, const char *bytes, size_t length)
{
    gzFile file = gzopen(path, mode);
    assert_non_null(file);
    assert_int_equal(gzwrite(file, bytes, (unsigned)length), length);
    assert_int_equal(gzclose(file), Z_OK);
}

static void print_batch(FILE *to, const batch *b)
{
    const uint64_t *keys = (const uint64_t *)b->block.items;
    const int32_t *offsets = (const int32_t *)(b->block.items + batch_offsets_at(b));
    const float *labels = (const float *)(b->block.items + batch_labels_at(b));
    for (size_t e = 0; e < b->examples; e++) {
        fprintf(to, "%g", labels[e]);
        for (size_t f = 0, bag = e; f < b->fields; f++, bag += b->examples) {
            for (int32_t i = offsets[bag]; i < offsets[bag + 1]; i++)
                fprintf(to, " %d:%llu", b->field_ids[f], (unsigned long long)keys[i]);
        }
        fputc('\n', to);
    }
}

/* The file's examples as lines of "label field:key ...", or else "error" and the message after the
 * file's name. The caller frees it. */
static char *read_file(const format *f, selection chosen)
{
    char *text;
    size_t length;
    FILE *to = open_memstream(&text, &length);
    source s;
    feed *batches;
    failure why;
    int rc = source_init(&s, path, f, chosen, &why);
    if (rc == 0) {
        assert_int_equal(feed_open(&s, 50, &batches, &why), 0);
        for (const batch *b; (rc = feed_next(batches, &b, &why)) == 0 && b;)
            print_batch(to, b);
        feed_close(batches);
    }
    source_fini(&s);
    if (rc < 0) {
        assert_memory_equal(why.message, path, strlen(path));
        rewind(to);
        fprintf(to, "error%s", why.message + strlen(path));
    }
    fclose(to);
    return text;
}

static char *read_text(const format *f, const char *text)
{
    write_bytes("wT", text, strlen(text));
    return read_file(f, (selection){0});
}

static void assert_owned(char *got, const char *expected)
{
    assert_string_equal(got, expected);
    free(got);
}

static void assert_owned_starts(char *got, const char *start)
{
    got[strnlen(got, strlen(start))] = 0;
    assert_owned(got, start);
}

/* Whether two files, both valid, give the same examples. */
static bool same(const format *f, const char *a, const char *b)
{
    char *first = read_text(f, a), *second = read_text(f, b);
    assert_true(first[0] == '0' || first[0] == '1');
    if (second[0] == 'e')
        assert_string_equal(second, first);
    bool equal = !strcmp(first, second);
    free(first);
    free(second);
    return equal;
}

#define CLEAN_CSV "label,site_id,age\n1,a b,30\n0,,41\n0,c,\n"

static void csv_reads_the_same_however_it_was_saved(void **state)
{
    (void)state;
    static const char *const forms[] = {
        "label,site_id,age\r\n1,a b,30\r\n0,,41\r\n0,c,",
        "label,site_id,age\r1,a b,30\r0,,41\r0,c,\r",
        "\357\273\277Label,Site ID,AGE\n1,a b,30\n0,,41\n0,c,\n",
        "label;site_id;age\n1;a b;30\n0;;41\n0;c;\n;;\n",
        "label\tsite_id\tage\n1\ta b\t30\n0\t\t41\n\t\t\n0\tc\t\n",
        "label|site_id|age\n1|a b|30\n0||41\n0|c|\n",
        "\"label\",\"site_id\",age\n\"1\",\"a b\",\"30\"\n0,\"\",41\n\"\",\"\",\"\"\n0,c,\n",
        "label , site_id , age \n1 , a b , 30\n  \n\n0, , 41\n0, \"c\" , \n",
        "Clicks, March\nsep=,\n\nlabel,site_id,age\n1,a b,30\n0,,41\n0,c,\n",
        "age,site_id,click\n30,a b,1\n41,,0\n,c,0\n",
        ",label,site_id,age\n0,1.0,a b,30.0\n1,0.0,,41.0\n2,0e0,c,\n",
        "label,site_id,age,\nTRUE,a b,30,\nfalse,,41,\nNo,c,,\n",
        "Report\nsold,site_id,age\n1,a b,30\n0,,41\n0,c,\n",
    };
    for (size_t i = 0; i < sizeof forms / sizeof *forms; i++)
        assert_true(same(&csv, CLEAN_CSV, forms[i]));
}

static void csv_keys_are_column_and_text(void **state)
{
    (void)state;
    assert_false(same(&csv, "label,a\n1,x\n", "label,b\n1,x\n"));
    assert_false(same(&csv, "label,a\n1,x\n", "label,a\n1,X\n"));
    assert_false(same(&csv, "label,a\n1,v1.0\n", "label,a\n1,v1\n"));
    assert_false(same(&csv, "label,a\n1,007\n", "label,a\n1,7\n"));
    assert_true(same(&csv, "label,a\n1,\"5\"\" nail, bent\"\n", "label;a\n1;5\" nail, bent\n"));
    assert_true(same(&csv, "y,event\n1,click\n0,view\n", "label,event\n1,click\n0,view\n"));
    assert_true(same(&csv, "label,a\n1,caf\xc3\xa9\n", "label,a\n1,cafe\xcc\x81\n"));
    assert_false(same(&csv, "label,a\n1,caf\xe9\n", "label,a\n1,caf\xe8\n")); /* Latin-1 */
    assert_owned(read_text(&csv, "label,a,b\n1,,\n"), "1\n");
}

/* Saved models would silently lose their rows if these changed. */
static void keys_keep_their_values(void **state)
{
    (void)state;
    char expected[128];
    const uint64_t count = 3 + 30, hex = 0x68fd1e64; /* floor(ln(260)^2) is 30 */
    snprintf(expected, sizeof expected, "1 1:%llu\n",
             (unsigned long long)XXH3_64bits_withSeed("Paris", 5, XXH3_64bits("home_town", 9)));
    assert_owned(read_text(&csv, "label,Home Town\n1,Paris\n"), expected);
    snprintf(expected, sizeof expected, "0 2:%llu 14:%llu\n",
             (unsigned long long)XXH3_64bits_withSeed(&count, 8, XXH3_64bits("i2", 2)),
             (unsigned long long)XXH3_64bits_withSeed(&hex, 8, XXH3_64bits("c1", 2)));
    assert_owned(read_text(&criteo, "0,,260,,,,,,,,,,,,68fd1e64\n"), expected);
}

static void label_and_ignore_choose_columns(void **state)
{
    (void)state;
    const format chosen = {.label = "Sold", .ignored_count = 1, .ignored = {"id"}};
    char *expected = read_text(&csv, CLEAN_CSV);
    assert_owned(read_text(&chosen, "id,site_id,sold,age\n7,a b,1,30\n8,,0,41\n9,c,0,\n"),
                 expected);
    free(expected);
    assert_owned(read_text(&chosen, "sold,a\n1,x\n"),
                 "error:1: there is no column \"id\" to ignore");
    assert_owned_starts(read_text(&chosen, "label,id\n1,x\n"),
                        "error:1: there is no header with a column \"Sold\"");
}

#define COUNTS(s) "1" s "260" s "-1" s s "0" s "3" s "4" s "5" s "6" s "7" s "8" s "9" s "10"
#define GAPS(s) s s s s s s s s s s s s s s s s s s s s s s s s
#define CRITEO_NAMES                                                                               \
    "I1,I2,I3,I4,I5,I6,I7,I8,I9,I10,I11,I12,I13,C1,C2,C3,C4,C5,C6,C7,C8,C9,C10,C11,C12,C13,C14,"   \
    "C15,C16,C17,C18,C19,C20,C21,C22,C23,C24,C25,C26"
#define FULL(s) COUNTS(s) s "68fd1e64" s "05db9164" GAPS(s) "aa"
#define SPARSE(s) COUNTS(s) s "0b153874"
#define CLEAN_CRITEO "1\t" FULL("\t") "\n0\t" SPARSE("\t") GAPS("\t") "\t\n"

static void criteo_reads_the_same_however_it_was_copied(void **state)
{
    (void)state;
    static const char *const forms[] = {
        "1," FULL(",") "\r\n0," SPARSE(","),
        "0,1," FULL(",") "\n1,0," SPARSE(",") "\n",
        "10000\t1\t" FULL("\t") "\t\n10001\t0\t" SPARSE("\t") "\n",
        "Id,Label," CRITEO_NAMES "\n7,1," FULL(",") "\n8,0," SPARSE(",") "\n",
        "Day 3\n\ntarget," CRITEO_NAMES "\n1," FULL(",") "\n0," SPARSE(",") "\n",
        CRITEO_NAMES ",label\n" FULL(",") ",1\n" SPARSE(",") GAPS(",") ",,0\n",
        "1.0,1.0,260.0,-1.0,,0.0,3,4,5,6,7,8,9,1e1,68FD1E64,5db9164" GAPS(",") "AA\n0," SPARSE(","),
    };
    for (size_t i = 0; i < sizeof forms / sizeof *forms; i++)
        assert_true(same(&criteo, CLEAN_CRITEO, forms[i]));
}

static void criteo_counts_share_logarithmic_buckets(void **state)
{
    (void)state;
    /* ln(x)^2 passes 30 between 239 and 240, and 31 between 261 and 262. */
    assert_true(same(&criteo, "1,240\n", "1,261\n"));
    assert_false(same(&criteo, "1,239\n", "1,240\n"));
    assert_false(same(&criteo, "1,261\n", "1,262\n"));
    assert_true(same(&criteo, "1,3\n", "1,4\n"));
    assert_false(same(&criteo, "1,1\n", "1,3\n"));
    assert_false(same(&criteo, "1,2\n", "1,5\n"));
    assert_false(same(&criteo, "1,-1\n", "1,-2\n"));
}

static void slots_group_repeats_and_drop_padding(void **state)
{
    (void)state;
    assert_owned(read_text(&slots, "click:1 7:11 3:18446744073709551615 7:12 7:11\r\n\n"
                                   "  3:0\t9:5   Click:0 \nclick:0"),
                 "1 7:11 7:12 7:11 3:18446744073709551615\n0 9:5\n0\n");
    assert_owned(read_text(&slots, "click:1\n"), "1\n");
    const format dense = {.kind = FORMAT_SLOTS, .ignored_count = 2, .ignored = {"dense", "4"}};
    assert_owned(read_text(&dense, "label:1 dense:0.25 4:9 5:6\n"), "1 5:6\n");
    assert_true(same(&slots, "click:1 user:3 ad:4\n", "click:1 USER:3 ad:4\n"));
    assert_false(same(&slots, "click:1 user:3 ad:4\n", "click:1 user:3 user:4\n"));
}

static const struct {
    const format *format;
    const char *text, *message;
} bad_files[] = {
    {&csv, "", "error is empty"},
    {&csv, "1,a,b\n0,c,d\n", "error:1: there is no header"},
    {&csv, "label,a,A\n1,x,y\n", "error:1: two columns are named"},
    {&csv, "label,,\n1,x,y\n", "error:1: there is no column to train on"},
    {&csv, "label,a\n1,x\n\n2,y\n", "error:4: the label, in \"label\", is \"2\""},
    {&csv, "label,a\n1,x\n,y\n", "error:3: the label, in \"label\", is \"\""},
    {&csv, "label,a\n\033[2J,x\n", "error:2: the label, in \"label\", is \"?[2J\""},
    {&csv, "label,a\r\n1,\"x\r\ny\"\r\nnan,z\r\n", "error:4: the label"},

    {&csv, "id,y\n1,1\n2,0\n",
     "error:3: the label, in \"id\", is \"2\" and must be 0 or 1; --label"},
    {&csv, "label,a,b\n1,x\n", "error:2: the line has 2 cells, but the file has 3 columns"},
    {&csv, "label,a\n1,x,y\n", "error:2: the line has 3 cells, but the file has 2 columns"},
    {&csv, "label,a\n1,x\n0,\"y\n1,z\n", "error:3: a cell opens a quote that is never closed"},
    {&csv, "label,a\n1,\"x\"y\n", "error:2: text follows the closing quote"},
    {&criteo, CLEAN_CRITEO "1\t2.5\n", "error:3: I1 is \"2.5\" and must be an integer"},
    {&criteo, CLEAN_CRITEO "1\t" COUNTS("\t") "\t1.2E+07\n", "error:3: C1 is \"1.2E+07\""},
    {&criteo, CLEAN_CRITEO "1\t" FULL("\t") "\tff\n", "error:3: the line has 41 cells"},
    {&criteo, "7\t" FULL("\t") "\n" CLEAN_CRITEO, "error:1: the label, in \"label\", is \"7\""},
    {&criteo, CLEAN_CSV, "error:1: the header has no column C26"},
    {&slots, "click:1 1:5\n1:6\n", "error:2: the line has no label"},
    {&slots, "click:1 1:5 click:0 1:6\n", "error:1: the line has a second label"},
    {&slots, "click:3 1:5\n", "error:1: the label, in \"click\", is \"3\""},
    {&slots, "click:1 15\n", "error:1: \"15\" is not of the form slot:key"},
    {&slots, "click:1 1:18446744073709551616\n", "error:1: the key of slot 1"},
    {&slots, "click:1 dense:0.5\n", "error:1: the key of slot dense is \"0.5\""},
};

static void a_bad_line_is_named_with_its_cause(void **state)
{
    (void)state;
    for (size_t i = 0; i < sizeof bad_files / sizeof *bad_files; i++)
        assert_owned_starts(read_text(bad_files[i].format, bad_files[i].text),
                            bad_files[i].message);
    static const char utf16[] = "\xff\xfel\0a\0b\0e\0l\0";
    write_bytes("wT", utf16, sizeof utf16 - 1);
    assert_owned_starts(read_file(&csv, (selection){0}), "error:1: there is a NUL byte");
}

static void limits_are_refused_by_name(void **state)
{
    (void)state;
    char *text = allocate(MAX_RECORD_BYTES + 100, 1);
    char *end = stpcpy(text, "label,a\n1,x\n0,");
    memset(end, 'y', MAX_RECORD_BYTES);
    assert_owned_starts(read_text(&csv, text), "error:3: there is no line break within 4 MiB");
    end[MAX_RECORD_BYTES - 2] = 0;
    assert_owned_starts(read_text(&csv, text), "1 1:");

    end = stpcpy(text, "click:1");
    for (int slot = 0; slot <= MAX_FIELDS; slot++)
        end += sprintf(end, " %d:1", slot);
    assert_owned(read_text(&slots, text), "error:1: the batch has more than 4096 different slots");
    end = stpcpy(text, "label");
    for (int i = 0; i <= MAX_FIELDS; i++)
        end += sprintf(end, ",c%d", i);
    assert_owned_starts(read_text(&csv, text), "error:1: there are more than 4096 columns");
    free(text);
}

/* Long enough to cross the reader's buffers many times, in the middle of quotes and of CRLFs. */
static void a_long_gzipped_file_keeps_its_order_and_line_numbers(void **state)
{
    (void)state;
    static const char *const breaks[] = {"\n", "\r\n", "\r\n\r\n", "\r"};
    char *text, *expected, cell[256], message[64];
    size_t length, expected_length;
    FILE *file = open_memstream(&text, &length), *to = open_memstream(&expected, &expected_length);
    uint64_t seed = 1, line = 2;
    fputs("label,a\n", file);
    while (ftell(file) < 3 * HEAD_BYTES) {
        unsigned value = (unsigned)support_random(&seed), ending = value >> 8 & 3;
        fprintf(file, "%u,\"%u\"\"\r\n,\"%s", value & 1, value, breaks[ending]);
        int size = snprintf(cell, sizeof cell, "%u\"\r\n,", value);
        fprintf(to, "%u 1:%llu\n", value & 1,
                (unsigned long long)XXH3_64bits_withSeed(cell, (size_t)size, XXH3_64bits("a", 1)));
        line += ending == 2 ? 3 : 2;
    }
    fclose(file);
    fclose(to);
    write_bytes("w1", text, length / 2);
    write_bytes("a1", text + length / 2, length - length / 2);
    char *got = read_file(&csv, (selection){0});
    assert_true(!strcmp(got, expected));
    free(got);

    write_bytes("a1", "x,y\n", 4);
    snprintf(message, sizeof message, "error:%llu: the label", (unsigned long long)line);
    assert_owned_starts(read_file(&csv, (selection){0}), message);
    assert_int_equal(truncate(path, (off_t)support_folder_bytes(folder) * 3 / 4), 0);
    assert_owned_starts(read_file(&csv, (selection){0}), "error: the gzip data stops short");
    free(text);
    free(expected);
}

static void a_holdout_splits_the_examples(void **state)
{
    (void)state;
    static const char text[] = "click:1 1:1\n\nclick:0 1:2\nclick:1 1:3\nclick:0 1:4\n";
    write_bytes("wT", text, sizeof text - 1);
    assert_owned(read_file(&slots, (selection){3, false}), "1 1:1\n0 1:2\n0 1:4\n");
    assert_owned(read_file(&slots, (selection){3, true}), "1 1:3\n");
}

static void damaged_files_pass_the_fuzz_target(void **state)
{
    (void)state;
    static const char bytes[] = "\"\n\r\t,;: 01.e-\xff";
    uint64_t seed = 2;
    for (int round = 0; round < 400; round++) {
        size_t chosen = round % (sizeof bad_files / sizeof *bad_files);
        uint8_t data[1024] = {(uint8_t)(bad_files[chosen].format->kind + 3 * (round % 5))};
        size_t length = strlen(bad_files[chosen].text);
        memcpy(data + 1, bad_files[chosen].text, length);
        for (int i = 0; i < 3 && length; i++)
            data[support_between(&seed, 1, length)] = bytes[support_random(&seed) % sizeof bytes];
        assert_int_equal(LLVMFuzzerTestOneInput(data, 1 + length), 0);
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(csv_reads_the_same_however_it_was_saved),
        cmocka_unit_test(csv_keys_are_column_and_text),
        cmocka_unit_test(keys_keep_their_values),
        cmocka_unit_test(label_and_ignore_choose_columns),
        cmocka_unit_test(criteo_reads_the_same_however_it_was_copied),
        cmocka_unit_test(criteo_counts_share_logarithmic_buckets),
        cmocka_unit_test(slots_group_repeats_and_drop_padding),
        cmocka_unit_test(a_bad_line_is_named_with_its_cause),
        cmocka_unit_test(limits_are_refused_by_name),
        cmocka_unit_test(a_long_gzipped_file_keeps_its_order_and_line_numbers),
        cmocka_unit_test(a_holdout_splits_the_examples),
        cmocka_unit_test(damaged_files_pass_the_fuzz_target),
    };
    if (!support_folder_create(folder))
        return 1;
    support_format(path, "%s/examples", folder);
    int failed = cmocka_run_group_tests(tests, NULL, NULL);
    support_folder_remove(folder);
    return failed;
}
