psd_add_test(cli-decimal SOURCES test_decimal.c LIBRARIES psctl_parts)
psd_add_replayed_fuzzer(load psctl_parts golden/ctr.txt golden/ctr.paddle golden/ctr.safetensors
                        golden/ctr.txt.manifest.json)
psd_add_pytest(cli commands dump load)
