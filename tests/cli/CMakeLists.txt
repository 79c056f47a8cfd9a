psd_add_test(cli-decimal SOURCES test_decimal.c LIBRARIES psctl_parts)
psd_add_fuzzer(load psctl_parts golden/ctr.txt golden/ctr.paddle golden/ctr.safetensors
               golden/ctr.txt.manifest.json)
add_executable(fill-caches fill_caches.c)
target_link_libraries(fill-caches PRIVATE psd_static)
psd_add_pytest(cli commands dump large load plan)
