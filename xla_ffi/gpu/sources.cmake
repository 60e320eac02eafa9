target_sources(
  _native
  PRIVATE xla_ffi/gpu/cuda_device.cc
          xla_ffi/gpu/driver.cc
          xla_ffi/gpu/handlers.cc
          xla_ffi/gpu/hip_device.cc
          xla_ffi/gpu/hip_runtime.cc
          xla_ffi/gpu/launch/append.cc
          xla_ffi/gpu/launch/float8.cc
          xla_ffi/gpu/launch/latent.cc
          xla_ffi/gpu/launch/norm.cc
          xla_ffi/gpu/launch/portable.cc
          xla_ffi/gpu/launch/problem_builder.cc
          xla_ffi/gpu/launch/short.cc
          xla_ffi/gpu/launch/sm90.cc
          xla_ffi/gpu/launch/sm90_builder.cc
          xla_ffi/gpu/launch/tiles.cc
          xla_ffi/gpu/program.cc)
