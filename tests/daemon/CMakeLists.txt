set(PSD_TEST_PYTHON python3 CACHE STRING "A Python with pytest, numpy and safetensors")

# psd_add_pytest(FOLDER NAME...): each test_NAME.py of this folder, as the test FOLDER-NAME.
function(psd_add_pytest folder)
  foreach(name ${ARGN})
    add_test(NAME ${folder}-${name} COMMAND ${PSD_TEST_PYTHON} -B -m pytest test_${name}.py
             WORKING_DIRECTORY ${CMAKE_CURRENT_SOURCE_DIR})
    set_tests_properties(${folder}-${name} PROPERTIES TIMEOUT 300
                         ENVIRONMENT PSD_BUILD=${PROJECT_BINARY_DIR})
  endforeach()
endfunction()

# psd_add_replayed_fuzzer(NAME LIBRARY SEED...): fuzz_NAME.c as a test on its seeds and, in a clang
# build with -DPSD_SANITIZE=fuzzer-no-link,address,undefined, as the libFuzzer program fuzz-NAME.
function(psd_add_replayed_fuzzer name library)
  add_executable(replay-${name} fuzz_${name}.c ${CMAKE_CURRENT_FUNCTION_LIST_DIR}/replay.c)
  target_link_libraries(replay-${name} PRIVATE ${library})
  add_test(NAME replay-${name} COMMAND replay-${name} ${ARGN}
           WORKING_DIRECTORY ${CMAKE_CURRENT_SOURCE_DIR})
  if(PSD_SANITIZE MATCHES fuzzer)
    add_executable(fuzz-${name} fuzz_${name}.c)
    target_link_libraries(fuzz-${name} PRIVATE ${library} -fsanitize=fuzzer)
  endif()
endfunction()

add_executable(scripted-trainer trainer.c)
target_link_libraries(scripted-trainer PRIVATE psd)

add_executable(soak soak.c)
target_link_libraries(soak PRIVATE psd_static psd_support)
add_test(NAME soak COMMAND soak 6 1 300)
set_tests_properties(soak PROPERTIES TIMEOUT 300)

psd_add_replayed_fuzzer(config psd_daemon_config seeds/all.conf)
psd_add_pytest(daemon config service)
# A program outside could not link a sanitized library.
if(NOT PSD_SANITIZE)
  psd_add_pytest(daemon deploy)
endif()
