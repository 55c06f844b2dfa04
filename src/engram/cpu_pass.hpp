#pragma once

#include "core/parallel.hpp"
#include "core/target.hpp"

namespace warpsmith::engram {

/// run_pass, as an entry of a backend's table.
template <class Pass>
void cpu_pass(const Pass& pass, const Target& /*target*/) {
  run_pass(pass);
}

}  // namespace warpsmith::engram
