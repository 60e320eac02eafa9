#include "launch.h"

#include <signal.h>

#include <atomic>
#include <cfenv>
#include <future>
#include <mutex>
#include <thread>

#include "block.h"

namespace emulator {
namespace {

constexpr unsigned kMostWorkers = 8;

struct sigaction earlier_action;

void on_bad_access(int, siginfo_t* signal, void*) {
  if (!BlockRunner::current()) {
    sigaction(SIGSEGV, &earlier_action, nullptr);  // which the access meets on its next try
    return;
  }
  trap(cause_of_bad_access(*signal, block_memory));
}

void catch_bad_accesses() {
  struct sigaction action = {};
  action.sa_sigaction = on_bad_access;
  action.sa_flags = SA_SIGINFO | SA_NODEFER;  // the handler does not return
  sigaction(SIGSEGV, &action, &earlier_action);
}

}  // namespace

std::string run(const Launch& launch) {
  // Launches take turns, so that they can share the runners and their stacks.
  static auto& mutex = *new std::mutex;
  static auto* runners = new BlockRunner[kMostWorkers];
  const std::lock_guard lock(mutex);
  catch_bad_accesses();

  const std::vector<int> order = order_of(launch.blocks, launch.seed);
  std::atomic<size_t> taken = 0;
  const auto work = [&](BlockRunner* runner) {
    GuardedMemory memory(launch.shared_bytes);
    std::string fault;
    // XLA's threads flush subnormal numbers to zero, and a GPU does not.
    std::fenv_t xla;
    std::fegetenv(&xla);
    std::fesetenv(FE_DFL_ENV);
    for (size_t turn; fault.empty() && (turn = taken++) < order.size();) {
      fault = runner->run(launch, order[turn], memory);
    }
    std::fesetenv(&xla);
    return fault;
  };

  const unsigned count =
      std::min({launch.blocks, std::thread::hardware_concurrency(), kMostWorkers});
  std::vector<std::future<std::string>> others;
  for (unsigned worker = 1; worker < count; ++worker) {
    others.push_back(std::async(std::launch::async, work, &runners[worker]));
  }
  std::string fault = work(&runners[0]);
  for (auto& other : others) fault = std::max(fault, other.get());
  sigaction(SIGSEGV, &earlier_action, nullptr);
  return fault;
}

}  // namespace emulator
