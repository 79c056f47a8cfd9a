/* psd-bench: measures psd through its public interface. */
#include "bench/common.h"

int main(int argc, char **argv)
{
    static const struct {
        const char *name;
        char *full_name;
        int (*run)(int, char **);
    } commands[] = {{"features", "psd-bench features", bench_features},
                    {"server", "psd-bench server", bench_server},
                    {"sharing", "psd-bench sharing", bench_sharing},
                    {"checkpoint", "psd-bench checkpoint", bench_checkpoint}};
    argp_err_exit_status = 2;
    argp_program_version = psd_version();
    for (size_t i = 0; argc > 1 && i < COUNT_OF(commands); i++) {
        if (!strcmp(argv[1], commands[i].name)) {
            argv[1] = commands[i].full_name;
            return commands[i].run(argc - 1, argv + 1);
        }
    }
    return bench_steps(argc, argv);
}
