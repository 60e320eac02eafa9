target_sources(_native PRIVATE xla_ffi/cpu/handlers.cc)
