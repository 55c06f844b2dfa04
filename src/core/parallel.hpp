#pragma once

#include "core/base.hpp"

namespace warpsmith {

/// Calls `body(i)` for i in [0, count) on the CPU's threads, or on this one when there is little to do.
/// `body` must not throw, and its results must not depend on the order.
template <class Body>
void parallel_for(Index count, Index elements_each, const Body& body) {
  constexpr Index kWorthThreads = 16384;
  [[maybe_unused]] const bool threaded = count > 1 && count * elements_each >= kWorthThreads;
#pragma omp parallel for schedule(static) if (threaded)
  for (Index i = 0; i < count; ++i) body(i);
}

/// Calls `pass(i)` for i in [0, pass.count()), where each call does a few elements' work.
template <class Pass>
void run_pass(const Pass& pass) {
  parallel_for(pass.count(), 8, pass);
}

}  // namespace warpsmith
