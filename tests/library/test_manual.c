/* The build cuts the example out of docs/library.md, and compiles it as manual-example. */
#include "tests/library/harness.h"

CPU_TEST(the_example_learns_and_resumes)
{
    support_path program, servers;
    const char *argv[] = {support_program(program, "manual-example"),
                          support_format(servers, "local:%s/model", work_folder()), NULL};
    static const char *const first_lines[] = {"step 1: loss ", "step 101: loss "};
    double losses[2];
    for (size_t run = 0; run < 2; run++) {
        support_output output = support_run(argv);
        doing("run %zu printed: %s%s", run + 1, output.out, output.err);
        const char *line = strstr(output.out, first_lines[run]);
        losses[run] = line ? strtod(line + strlen(first_lines[run]), NULL) : NAN;
        free(output.out);
        free(output.err);
        EQUAL(output.status, 0);
    }
    EXPECT(losses[0] > 0.1 && losses[1] < losses[0] / 10);
}
