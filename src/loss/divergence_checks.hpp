#pragma once

#include "core/checks.hpp"
#include "loss/divergence.hpp"

namespace warpsmith {

/// A float32 scalar, or null if it is absent.
inline float* checked_scalar(Argument argument) {
  return argument.dtype(DType::kFloat32).shape({}).contiguous<float>();
}

inline DivergenceInputs checked_jsd(const Arguments& check, const Rows& student, const Rows& teacher,
                                    const OptionalTensor& labels, const JsdOptions& options) {
  check.require(options.beta >= 0 && options.beta <= 1, "beta is ", options.beta, ", expected 0 to 1");
  const Vector checked =
      check("labels", labels).dtype({DType::kInt64, DType::kInt32}).shape({student.count}).vector();
  return {student, teacher, Divergence::jsd(options.beta), {checked, options.ignore_index}};
}

}  // namespace warpsmith
