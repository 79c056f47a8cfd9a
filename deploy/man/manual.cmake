# Makes the man pages from the programs' --help: one for psd, one for psctl and one for each of its
# commands. Run with -DHELP2MAN= -DPSD= -DPSCTL= -DVERSION= -DOUTPUT=.
set(ENV{ARGP_HELP_FMT} "rmargin=1000,no-dup-args-note")

function(make_page name program summary help_option)
  execute_process(COMMAND ${HELP2MAN} --no-info --name=${summary} --version-string=${VERSION}
                          "--source=psd ${VERSION}" --help-option=${help_option} ${ARGN} ${program}
                  OUTPUT_VARIABLE page COMMAND_ERROR_IS_FATAL ANY)
  string(TOUPPER ${name} title)
  string(REGEX REPLACE "\n\\.TH [^ ]+" "\n.TH ${title}" page "${page}")
  string(REGEX REPLACE "\n\\.SH NAME\n[^ ]+" "\n.SH NAME\n${name}" page "${page}")
  file(WRITE ${OUTPUT}/${name}.1 "${page}")
  execute_process(COMMAND gzip -9n ${OUTPUT}/${name}.1 COMMAND_ERROR_IS_FATAL ANY)
endfunction()

file(REMOVE_RECURSE ${OUTPUT})
make_page(psd ${PSD} "serve shards of sparse embedding tables" --help
          --include=${CMAKE_CURRENT_LIST_DIR}/psd.h2m)
make_page(psctl ${PSCTL} "administer psd servers" --help
          --include=${CMAKE_CURRENT_LIST_DIR}/psctl.h2m)

execute_process(COMMAND ${PSCTL} --help OUTPUT_VARIABLE help COMMAND_ERROR_IS_FATAL ANY)
string(REGEX MATCHALL "\n  [a-z][a-z -]*  [A-Z][^\n]*" lines "${help}")
foreach(line IN LISTS lines)
  string(REGEX MATCH "([a-z][a-z -]*[a-z])  +(.*)" line "${line}")
  string(REPLACE " " "-" name "psctl ${CMAKE_MATCH_1}")
  make_page(${name} ${PSCTL} "${CMAKE_MATCH_2}" "${CMAKE_MATCH_1} --help"
            --include=${CMAKE_CURRENT_LIST_DIR}/command.h2m)
endforeach()
