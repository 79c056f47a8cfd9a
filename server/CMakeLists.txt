add_library(psd_server_objects OBJECT archive.c catalogue.c data.c declare.c excerpt.c folder.c
  handover.c heap.c history.c job.c ledger.c meeting.c merge.c network.c order.c part.c partition.c
  request.c round.c rowset.c runs.c save.c scan.c server.c shard.c stats.c upkeep.c view.c)
target_link_libraries(psd_server_objects PUBLIC psd_proto)

# A server with no client, cache or CUDA.
add_library(psd_server STATIC)
target_link_libraries(psd_server PUBLIC psd_server_objects psd_proto psd_core)

add_subdirectory(daemon)
