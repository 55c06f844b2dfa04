#pragma once

// Turns a call on quantized operands into one that a kernel takes, in the caller's workspace.

#include "gemm/scaled/call.hpp"
#include "gemm/scaled/passes.hpp"

namespace warpsmith::scaled {

/// A rehearsal takes the same steps as a run, but only counts the memory that they need.
class Preparation {
 public:
  /// A rehearsal.
  explicit Preparation(const Call& call);
  Preparation(const Call& call, const Passes& passes, const Target& target);

  [[nodiscard]] bool rehearses() const { return passes_ == nullptr; }
  [[nodiscard]] Index bytes() const { return used_; }

  /// What the kernel is to be given. It starts with the operands of the call's.
  GemmCall gemm;

  /// To bfloat16 if that is exact, with NVFP4's scale of a whole tensor in `gemm.alpha`. Otherwise to float32.
  void decode_a();
  void decode_both();
  /// For a kernel that decodes an operand to bfloat16 itself: returns the codes, without their tensor's scale.
  quant::Encoded blocks_of_a();
  quant::Encoded blocks_of_b();

  /// Gives the results that are to be cast a place as floats.
  void hold_results();
  /// After the product.
  void cast_results() const;

  void* take(Index bytes);
  /// A matrix in the workspace, whose rows start on 16-byte boundaries.
  Matrices take_matrix(Index rows, Index columns, DType dtype);

  /// A float32 copy.
  Matrices widened(const Matrices& floats);

  /// Each group's [K, N] within b's values.
  [[nodiscard]] Matrices unstacked(Matrices stack) const;

 private:
  quant::Encoded blocks(quant::Encoded codes, const float*& amax);
  /// Gives `values` a place, and returns the pass that fills it.
  quant::CastBackCall decoding(const quant::Encoded& codes, bool as_stored, Matrices& values);
  quant::CastBackCall decoding_of_a();
  void regroup(quant::Encoded& codes);
  void cast(const Matrices& floats, const quant::Encoded& to) const;

  const Call& call_;
  const Passes* passes_ = nullptr;
  const Target* target_ = nullptr;
  Index used_ = 0;
  bool holds_results_ = false;
};

/// Rehearses `prepare(preparation)`. If the call has a workspace, runs it and then `multiply(preparation.gemm)`.
/// Returns the bytes of workspace needed.
template <class Prepare, class Multiply>
Index prepare_and_multiply(const Call& call, const Passes& passes, const Target& target, const Prepare& prepare,
                           const Multiply& multiply) {
  Preparation rehearsal(call);
  prepare(rehearsal);
  if (call.workspace_bytes < 0) return rehearsal.bytes();
  if (call.workspace_bytes < rehearsal.bytes()) {
    fail(ErrorKind::kValue, "scaled_mm: workspace has ", call.workspace_bytes, " bytes, expected at least ",
         rehearsal.bytes());
  }
  Preparation preparation(call, passes, target);
  prepare(preparation);
  multiply(preparation.gemm);
  preparation.cast_results();
  return rehearsal.bytes();
}

/// Decodes both operands.
void prepare_floats(Preparation& preparation);

/// The whole of a call, by a product of floats.
Index multiply_decoded(const Call& call, const Passes& passes, const GemmKernels& kernels, const Target& target);

}  // namespace warpsmith::scaled
