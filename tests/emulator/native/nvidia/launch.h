// What the stand-in driver asks of the emulator.
#pragma once

#include <string>

#include "instructions.h"

namespace emulator::ptx {

struct Launch {
  const Kernel* kernel;
  void** arguments;
  u32 blocks, threads, shared_bytes;
  u32 multiprocessors;    // each holds one block at a time
  u32 seed;               // of the order in which blocks, warps and lanes run, and copies land
  u32 most_milliseconds;  // of processor time
};

// Sets `fault` if something went wrong.
extern "C" void run_grid(const Launch& launch, std::string& fault);

}  // namespace emulator::ptx
