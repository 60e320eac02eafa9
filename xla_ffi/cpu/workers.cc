#include "cpu/workers.h"

#include <algorithm>
#include <condition_variable>
#include <exception>
#include <memory>
#include <mutex>

namespace jax_gqa::cpu {
namespace {

// Less than this takes about as long as waking a thread does.
constexpr double kMultiplicationsPerThread = 1 << 20;

// Outlives the handler, because the pool may reach a scheduled call long after the work is done.
class Job {
 public:
  explicit Job(const std::function<void()>& work) : work_(&work) {}

  void join() noexcept {
    std::unique_lock lock(mutex_);
    const auto* work = work_;
    if (!work) return;
    ++running_;
    lock.unlock();
    std::exception_ptr failure;
    try {
      (*work)();
    } catch (...) {
      failure = std::current_exception();
    }
    lock.lock();
    if (failure) failure_ = failure;
    if (--running_ == 0) idle_.notify_one();
  }

  // Turns later threads away, and waits for those that have joined.
  void close() {
    std::unique_lock lock(mutex_);
    work_ = nullptr;
    idle_.wait(lock, [this] { return running_ == 0; });
    if (failure_) std::rethrow_exception(failure_);
  }

 private:
  std::mutex mutex_;
  std::condition_variable idle_;
  const std::function<void()>* work_;
  int running_ = 0;
  std::exception_ptr failure_;
};

}  // namespace

int Workers::useful_threads(i64 tasks, double multiplications) const {
  const double limit = std::min(
      {double(pool_.num_threads()), double(tasks), multiplications / kMultiplicationsPerThread});
  return larger(int(limit), 1);
}

void Workers::run(int threads, const std::function<void()>& work) const {
  const auto job = std::make_shared<Job>(work);
  try {
    for (int thread = 1; thread < threads; ++thread) pool_.Schedule([job] { job->join(); });
  } catch (const std::bad_alloc&) {
    // Threads that were scheduled already refer to `work`, so carry on with those.
  }
  job->join();
  job->close();
}

}  // namespace jax_gqa::cpu
