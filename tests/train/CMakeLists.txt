pkg_check_modules(jansson REQUIRED IMPORTED_TARGET jansson)

psd_add_test(train-input SOURCES test_input.c fuzz_input.c LIBRARIES train_input psd_support)
psd_add_test(train SOURCES test_train.c LIBRARIES psd psd_support PkgConfig::jansson m LABELS gpu)
add_dependencies(test-train psd-train psd_daemon)

# Needs clang, and -DPSD_SANITIZE=fuzzer-no-link,address,undefined.
if(PSD_SANITIZE MATCHES fuzzer)
  add_executable(fuzz-train-input fuzz_input.c)
  target_link_libraries(fuzz-train-input PRIVATE train_input -fsanitize=fuzzer)
endif()
