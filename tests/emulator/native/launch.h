// Runs a kernel on this machine's cores.
#pragma once

#include <string>

#include "lane.h"
#include "order.h"

namespace emulator {

struct Launch {
  const Kernel* kernel;
  void** arguments;
  unsigned blocks, threads, shared_bytes;
  bool flushes_subnormals;
  unsigned seed;  // of the order in which blocks, waves and lanes run
};

// What went wrong, or nothing.
std::string run(const Launch& launch);

}  // namespace emulator
