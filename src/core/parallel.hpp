#pragma once

#include <exception>

#include "core/base.hpp"
#include "core/target.hpp"

namespace warpsmith {

/// Calls `body(i)` for i in [0, count) on the CPU's threads, or on this one when there is little to do.
/// Its results must not depend on the order. If calls throw, one of their errors is thrown after the loop.
template <class Body>
void parallel_for(Index count, Index elements_each, const Body& body) {
  constexpr Index kWorthThreads = 16384;
  [[maybe_unused]] const bool threaded = count > 1 && count * elements_each >= kWorthThreads;
  std::exception_ptr error;
#pragma omp parallel for schedule(static) if (threaded)
  for (Index i = 0; i < count; ++i) {
    try {
      body(i);
    } catch (...) {  // One that left the loop would end the process.
#pragma omp critical(warpsmith_parallel_for)
      error = std::current_exception();
    }
  }
  if (error) std::rethrow_exception(error);
}

/// Calls `pass(i)` for i in [0, pass.count()), where each call does a few elements' work.
template <class Pass>
void run_pass(const Pass& pass) {
  parallel_for(pass.count(), 8, pass);
}

/// run_pass, as an entry of a backend's table.
template <class Pass>
void cpu_pass(const Pass& pass, const Target& /*target*/) {
  run_pass(pass);
}

}  // namespace warpsmith
