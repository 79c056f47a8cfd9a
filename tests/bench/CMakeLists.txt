psd_add_test(bench SOURCES test_bench.c LIBRARIES psd_bench)
target_compile_definitions(test-bench PRIVATE BENCH_FOLDER="${PROJECT_SOURCE_DIR}/bench")
add_dependencies(test-bench psd-bench)
