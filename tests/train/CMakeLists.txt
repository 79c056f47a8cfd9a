pkg_check_modules(jansson REQUIRED IMPORTED_TARGET jansson)

psd_add_test(train-input SOURCES test_input.c fuzz_train_input.c LIBRARIES train_input psd_support)
psd_add_test(train SOURCES test_train.c LIBRARIES psd psd_support PkgConfig::jansson m LABELS gpu)
add_dependencies(test-train psd-train psd_daemon)

psd_add_fuzzer(train-input train_input) # test_input.c runs it on seeds of its own
