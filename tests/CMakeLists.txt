pkg_check_modules(cmocka REQUIRED IMPORTED_TARGET cmocka)
add_compile_options($<$<COMPILE_LANGUAGE:C>:-Wno-error>)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests/bin)
set(PSD_TEST_PYTHON python3 CACHE STRING "A Python with pytest, numpy and safetensors")

# psd_add_test(NAME SOURCES ... [LIBRARIES ...] [LABELS ...]): one cmocka program.
function(psd_add_test name)
  cmake_parse_arguments(arg "" "" "SOURCES;LIBRARIES;LABELS" ${ARGN})
  add_executable(test-${name} ${arg_SOURCES})
  target_link_libraries(test-${name} PRIVATE PkgConfig::cmocka ${arg_LIBRARIES})
  add_test(NAME ${name} COMMAND test-${name})
  set_tests_properties(${name} PROPERTIES TIMEOUT 300 LABELS "${arg_LABELS}")
endfunction()

# psd_add_pytest(FOLDER NAME...): each test_NAME.py of this folder, as the test FOLDER-NAME.
function(psd_add_pytest folder)
  foreach(name ${ARGN})
    add_test(NAME ${folder}-${name} COMMAND ${PSD_TEST_PYTHON} -B -m pytest test_${name}.py
             WORKING_DIRECTORY ${CMAKE_CURRENT_SOURCE_DIR})
    set_tests_properties(${folder}-${name} PROPERTIES TIMEOUT 300
                         ENVIRONMENT PSD_BUILD=${PROJECT_BINARY_DIR})
  endforeach()
endfunction()

# psd_add_fuzzer(NAME LIBRARY [SEED...]): fuzz_NAME.c as a test on its seeds and, in a clang build
# with -DPSD_SANITIZE=fuzzer-no-link,address,undefined, as the libFuzzer program fuzz-NAME.
function(psd_add_fuzzer name library)
  string(REPLACE - _ source fuzz_${name}.c)
  if(ARGN)
    add_executable(replay-${name} ${source} ${PROJECT_SOURCE_DIR}/tests/fuzz/replay.c)
    target_link_libraries(replay-${name} PRIVATE ${library})
    add_test(NAME replay-${name} COMMAND replay-${name} ${ARGN}
             WORKING_DIRECTORY ${CMAKE_CURRENT_SOURCE_DIR})
  endif()
  if(PSD_SANITIZE MATCHES fuzzer)
    add_executable(fuzz-${name} ${source})
    target_link_libraries(fuzz-${name} PRIVATE ${library} -fsanitize=fuzzer)
  endif()
endfunction()

foreach(folder core cache library server daemon cli train bench)
  add_subdirectory(${folder})
endforeach()
