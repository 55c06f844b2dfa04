#pragma once

// What the family's entry points share: the checks, the layout of the workspace, and the dispatch.

#include "core/checks.hpp"
#include "core/registry.hpp"
#include "mhc/steps.hpp"

namespace warpsmith::mhc {

/// An op of the family. They all have the same backends.
Op<Kernels> make_op(std::string_view name);

/// The parts of a workspace, which steps.hpp describes. Those that a call has no use for are null.
struct Workspace {
  Index bytes = 0;
  Index slabs = 1;
  Index parts = 1;
  float* weights = nullptr;
  float* sums = nullptr;
  float* grad_weights = nullptr;
  float* factors = nullptr;
  float* terms = nullptr;
  float* divisors = nullptr;
  StreamRows logits;
  StreamRows grad_pre;
  StreamRows grad_mixes;
};

/// Turns one call's arguments into operands, and runs the steps made of them.
class Call {
 public:
  Call(const Op<Kernels>& op, const TensorView& any) : op_(op), device_(any.device()), check(op.name(), device_) {}

  /// Takes the sizes from a tensor [T, M, H].
  void size_from(std::string_view name, const TensorView& residual);
  void set_streams(std::string_view name, Index streams);

  [[nodiscard]] StreamRows input(std::string_view name, const OptionalTensor& tensor,
                                 std::initializer_list<Index> expected) const;
  [[nodiscard]] StreamRows output(std::string_view name, const OptionalTensor& tensor,
                                  std::initializer_list<Index> expected) const;
  [[nodiscard]] StreamRows fp32_output(std::string_view name, const OptionalTensor& tensor,
                                       std::initializer_list<Index> expected) const;

  [[nodiscard]] MhcOptions checked(const MhcOptions& options) const;
  [[nodiscard]] Workspace workspace(const TensorView& tensor, Index repeat, bool backward) const;

  void run(const Steps& steps, const Execution& execution) const {
    op_.run(&Kernels::run, steps, device_, execution);
  }

 private:
  const Op<Kernels>& op_;
  Device device_;

 public:
  Arguments check;
  Shape shape;
};

}  // namespace warpsmith::mhc
