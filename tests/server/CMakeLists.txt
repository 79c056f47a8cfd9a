add_library(psd_server_harness STATIC harness.c)
target_link_libraries(psd_server_harness PUBLIC psd_static psd_support PkgConfig::cmocka)

foreach(name jobs)
  psd_add_test(server-${name} SOURCES test_${name}.c LIBRARIES psd_server_harness)
endforeach()
