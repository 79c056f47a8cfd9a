pkg_check_modules(bench_libraries REQUIRED IMPORTED_TARGET hiredis jansson)

add_library(psd_bench STATIC check.c checkpoint.c common.c features.c machine.c measure.c server.c
                             sharing.c steps.c workload.c)
target_link_libraries(psd_bench PUBLIC psd psd_support PkgConfig::bench_libraries Threads::Threads)

add_executable(psd-bench main.c)
target_link_libraries(psd-bench PRIVATE psd_bench)
add_dependencies(psd-bench psd_daemon psctl)
