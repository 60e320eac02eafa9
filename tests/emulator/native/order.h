// The order in which blocks, waves and lanes run.
#pragma once

#include <algorithm>
#include <numeric>
#include <random>
#include <vector>

namespace emulator {

// 0 .. count - 1: rising, falling or shuffled, as the seed's remainder by 3 is 0, 1 or 2.
inline std::vector<int> order_of(int count, unsigned seed) {
  std::vector<int> order(count);
  std::iota(order.begin(), order.end(), 0);
  if (seed % 3 == 1) std::reverse(order.begin(), order.end());
  if (seed % 3 == 2) std::shuffle(order.begin(), order.end(), std::minstd_rand(seed));
  return order;
}

}  // namespace emulator
