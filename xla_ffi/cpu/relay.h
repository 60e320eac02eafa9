// Lets several threads add into one array of blocks in a fixed order, so that the sums do not
// depend on timing or on the number of threads.
#pragma once

#include <atomic>
#include <chrono>
#include <limits>
#include <thread>

namespace jax_gqa::cpu {

// One of a sequence of steps, each of which visits some blocks in rising order. A step touches a
// block only after all earlier steps have left it behind.
//
// Steps must be taken in order by threads that run them at once and to the end. Then the earliest
// unfinished step is always running and never waits, so there is no deadlock.
class RelayStep {
 public:
  // This step and all before it are done with the blocks below this one. Starts at 0.
  using Progress = std::atomic<int>;

  RelayStep(Progress* of_each_step, long long step)
      : own_(of_each_step[step]), previous_(step > 0 ? &of_each_step[step - 1] : nullptr) {}

  template <class Update>
  void in_turn(int block, Update update) {
    // An update is a small part of the work on a block, so a long wait means that the thread ahead
    // has lost its processor. Then this one gives up its own.
    int yields = 0;
    while (previous_ && previous_->load(std::memory_order_acquire) <= block) {
      if (yields < kYieldsBeforeSleep) {
        ++yields;
        std::this_thread::yield();
      } else {
        std::this_thread::sleep_for(std::chrono::microseconds(50));
      }
    }
    update();
    own_.store(block + 1, std::memory_order_release);
  }

  // Ends the step. `update` may touch every block.
  template <class Update>
  void finish(Update update) {
    in_turn(std::numeric_limits<int>::max() - 1, update);
  }

 private:
  static constexpr int kYieldsBeforeSleep = 200;

  Progress& own_;
  const Progress* previous_;
};

}  // namespace jax_gqa::cpu
