add_executable(scripted-trainer trainer.c)
target_link_libraries(scripted-trainer PRIVATE psd)

add_executable(soak soak.c)
target_link_libraries(soak PRIVATE psd_static psd_support)
add_test(NAME soak COMMAND soak 6 1 300)
set_tests_properties(soak PROPERTIES TIMEOUT 300)

psd_add_fuzzer(config psd_daemon_config seeds/all.conf)
psd_add_pytest(daemon config service)
# A program outside could not link a sanitized library.
if(NOT PSD_SANITIZE)
  psd_add_pytest(daemon deploy)
endif()
