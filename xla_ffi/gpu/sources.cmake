target_sources(_native PRIVATE xla_ffi/gpu/attention_handlers.cc)
