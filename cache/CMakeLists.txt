add_library(psd_cache OBJECT
  batch.c budget.c cache.c device.c flush.c growth.c host.c keyed.c level.c pipeline.c plan.c
  region.c relay.c router.c shuttle.c step.c swap.c ticket.c turns.c workspace.c
  cpu/backend.c cpu/choose.c cpu/group.c cpu/index.c cpu/move.c cpu/plan.c cpu/route.c
  cpu/search.c cpu/step.c)
