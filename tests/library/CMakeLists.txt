set(manual ${PROJECT_SOURCE_DIR}/docs/library.md)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${manual})
file(READ ${manual} text)
string(REGEX MATCH "```c\n([^`]*)```" block "${text}")
file(GENERATE OUTPUT manual_example.c CONTENT "${CMAKE_MATCH_1}")
add_executable(manual-example ${CMAKE_CURRENT_BINARY_DIR}/manual_example.c)
target_link_libraries(manual-example PRIVATE psd)

psd_add_test(library
  SOURCES main.c counting.c harness.c model.c scenario.c scenario_run.c
          test_batches.c test_optimizers.c test_caches.c test_tables.c test_input.c test_clients.c
          test_property.c test_checkpoints.c test_faults.c test_chaos.c test_manual.c test_large.c
          test_routers.c test_sharing.c
  LIBRARIES psd psd_support Threads::Threads)
add_dependencies(test-library psd_daemon manual-example)

# The longest topics are tests of their own, so that they run side by side.
set(long_topics property checkpoints faults chaos)
foreach(topic ${long_topics})
  add_test(NAME library-${topic} COMMAND test-library)
  set_tests_properties(library-${topic} PROPERTIES TIMEOUT 300
                       ENVIRONMENT "PSD_TEST_FILTER=${topic}/*")
endforeach()
list(JOIN long_topics "/*," patterns)
set_tests_properties(library PROPERTIES ENVIRONMENT "PSD_TEST_SKIP=${patterns}/*")
