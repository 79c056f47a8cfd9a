pkg_check_modules(cmocka REQUIRED IMPORTED_TARGET cmocka)
add_compile_options($<$<COMPILE_LANGUAGE:C>:-Wno-error>)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests/bin)

# psd_add_test(NAME SOURCES ... [LIBRARIES ...] [LABELS ...]): one cmocka program.
function(psd_add_test name)
  cmake_parse_arguments(arg "" "" "SOURCES;LIBRARIES;LABELS" ${ARGN})
  add_executable(test-${name} ${arg_SOURCES})
  target_link_libraries(test-${name} PRIVATE PkgConfig::cmocka ${arg_LIBRARIES})
  add_test(NAME ${name} COMMAND test-${name})
  set_tests_properties(${name} PROPERTIES TIMEOUT 300 LABELS "${arg_LABELS}")
endfunction()

foreach(folder core cache library server daemon cli train bench)
  add_subdirectory(${folder})
endforeach()
