#pragma once

// What the backends of scaled_mm receive.

#include <algorithm>
#include <optional>

#include "gemm/gemm.hpp"
#include "quant/encoded.hpp"

namespace warpsmith::scaled {

struct Call {
  /// Its `a` and `b` have only their extents, unless `a` is floats. With `y`, so have its results.
  GemmCall gemm;
  std::optional<quant::Encoded> a;
  quant::Encoded b;
  bool transposes_b = false;
  int stack_pitch = 0;   ///< The rows of b from one matrix to the next.
  int first_column = 0;  ///< Of b's matrices: where the product's columns start.
  bool scales_by_group = false;

  // The casts of the results: a gated activation's, or with `y` alone the exponentials.
  std::optional<quant::Encoded> y;
  std::optional<quant::Encoded> preactivation;

  void* workspace = nullptr;
  Index workspace_bytes = -1;  ///< Negative if the call only asks how many it needs.

  /// A transform that both operands have along the sums cancels.
  [[nodiscard]] bool keeps_hadamard() const {
    return gemm.sums_rows && a && a->hadamard && b.hadamard &&
           std::ranges::equal(a->hadamard_weights.of, b.hadamard_weights.of);
  }

  /// Whether bfloat16 holds every value of both operands, leaving aside NVFP4's scale of a whole tensor.
  [[nodiscard]] bool fits_bfloat16() const {
    const auto fits = [this](const quant::Encoded& e) {
      return e.scaling.type != ScaleType::kFloat32 && !e.amax_per_line && (!e.hadamard || keeps_hadamard());
    };
    return fits(b) && (a ? fits(*a) : gemm.a.dtype == DType::kBFloat16);
  }
};

/// A call that its caller could also make in separate steps.
struct Proposal {
  const Call* call;
};

struct Kernels {
  /// Returns the bytes of workspace that it needs.
  Index (*multiply)(const Call&, const Target&);
  std::string (*decline)(const Call&, const DeviceInfo&) = [](const Call&, const DeviceInfo&) {
    return std::string();
  };
  bool (*is_quickest)(const Proposal&, const Target&) = [](const Proposal& proposal, const Target&) {
    return !proposal.call->gemm.has_tail() || proposal.call->fits_bfloat16();
  };
};

extern const Kernels kCpu;
extern const Kernels kCuda;
extern const Kernels kSm90;

}  // namespace warpsmith::scaled
