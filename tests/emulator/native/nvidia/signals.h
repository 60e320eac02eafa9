// Turns a bad access, or a launch that does not end, into an error.
#pragma once

#include <dlfcn.h>
#include <signal.h>
#include <time.h>
#include <ucontext.h>
#include <unistd.h>

#include "grid.h"

namespace emulator::ptx {

// While it lives, and only for the thread that made it.
class FaultCatcher {
 public:
  explicit FaultCatcher(const Launch& launch) : kernel_(launch.kernel) {
    current = this;
    install(SIGSEGV, on_bad_access, &earlier_on_access);
    install(SIGVTALRM, on_time_limit, &earlier_on_alarm);
    sigevent event = {};
    event.sigev_notify = SIGEV_THREAD_ID, event.sigev_signo = SIGVTALRM;
    event._sigev_un._tid = gettid();
    timer_create(CLOCK_THREAD_CPUTIME_ID, &event, &timer_);
    const itimerspec times = {
        {0, 1'000'000},
        {launch.most_milliseconds / 1000, launch.most_milliseconds % 1000 * 1'000'000}};
    timer_settime(timer_, 0, &times, nullptr);
  }

  ~FaultCatcher() {
    current = nullptr;
    timer_delete(timer_);
    sigaction(SIGVTALRM, &earlier_on_alarm, nullptr);
    sigaction(SIGSEGV, &earlier_on_access, nullptr);
  }

 private:
  struct Interrupted {
    u64 frame, instruction;

    static Interrupted of(void* context) {
      const mcontext_t& machine = static_cast<ucontext_t*>(context)->uc_mcontext;
#ifdef __x86_64__
      return {u64(machine.gregs[REG_RBP]), u64(machine.gregs[REG_RIP])};
#else
      return {machine.regs[29], machine.pc};
#endif
    }

    [[noreturn]] void fail(const char* cause) const {
      end_launch(cause, reinterpret_cast<void*>(frame), reinterpret_cast<void*>(instruction + 1));
    }
  };

  static void install(int signal, void (*handler)(int, siginfo_t*, void*),
                      struct sigaction* earlier) {
    struct sigaction action = {};
    action.sa_sigaction = handler;
    action.sa_flags = SA_SIGINFO | SA_NODEFER | SA_RESTART;  // a handler may not return
    sigaction(signal, &action, earlier);
  }

  static void on_bad_access(int, siginfo_t* signal, void* context) {
    if (!current) {
      sigaction(SIGSEGV, &earlier_on_access, nullptr);  // which the access meets on its next try
      return;
    }
    Interrupted::of(context).fail(cause_of_bad_access(*signal, here->dynamic_shared));
  }

  // The emulator's own code cannot be left half way, so the timer goes on until it meets the
  // kernel's.
  static void on_time_limit(int, siginfo_t*, void* context) {
    const Interrupted place = Interrupted::of(context);
    Dl_info own, found;
    if (current && dladdr(current->kernel_, &own) &&
        dladdr(reinterpret_cast<void*>(place.instruction), &found) &&
        found.dli_fbase == own.dli_fbase) {
      place.fail("still running after JAX_GQA_EMULATOR_SECONDS");
    }
  }

  static inline thread_local FaultCatcher* current;
  static inline struct sigaction earlier_on_access, earlier_on_alarm;

  const Kernel* kernel_;
  timer_t timer_;
};

}  // namespace emulator::ptx
