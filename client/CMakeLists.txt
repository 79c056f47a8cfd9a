add_library(psd_client OBJECT admin.c channel.c checkpoint.c client.c cluster.c dense.c export.c
  history.c lease.c meeting.c route.c scan.c share.c step.c store.c summary.c table.c write.c)
target_link_libraries(psd_client PUBLIC psd_proto)
set(parts psd_client psd_cache psd_cuda psd_server_objects psd_proto psd_core)

add_library(psd SHARED)
target_link_libraries(psd PRIVATE ${parts})
target_include_directories(psd INTERFACE $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>)
# nodelete: libuv and the fork handler leave callbacks behind that must stay mapped.
target_link_options(psd PRIVATE LINKER:-z,nodelete LINKER:--exclude-libs,ALL)
set_target_properties(psd PROPERTIES VERSION ${PROJECT_VERSION} SOVERSION ${PROJECT_VERSION_MAJOR}
  LINKER_LANGUAGE C)

add_library(psd_static STATIC)
target_link_libraries(psd_static PUBLIC ${parts})
set_target_properties(psd_static PROPERTIES OUTPUT_NAME psd LINKER_LANGUAGE C)
