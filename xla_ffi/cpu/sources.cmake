# No -m flags: each kernels_*.cc widens the instruction set for its own namespace only.
set(cpu_kernels
    xla_ffi/cpu/kernels_avx512.cc xla_ffi/cpu/kernels_avx2.cc xla_ffi/cpu/kernels_generic.cc)
set_source_files_properties(${cpu_kernels} PROPERTIES COMPILE_OPTIONS -ffp-contract=fast)

target_sources(_native PRIVATE ${cpu_kernels}
               xla_ffi/cpu/handlers.cc xla_ffi/cpu/instruction_set.cc xla_ffi/cpu/workers.cc)
