#pragma once

#include "core/base.hpp"

namespace warpsmith {

/// What device/total.cuh does on a GPU.
template <class Op>
void total_on_cpu(const Op& op) {
  typename Op::Sums sums;
  for (Index index = 0; index < op.count(); ++index) sums = sums + op.terms(index);
  op.finish(sums);
}

}  // namespace warpsmith
