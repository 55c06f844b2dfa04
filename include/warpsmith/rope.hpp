#pragma once

#include "warpsmith/backend.hpp"
#include "warpsmith/tensor.hpp"

namespace warpsmith {

struct RopeOptions {
  bool inverse = false;  ///< Rotate the other way, which is the backward pass.
};

struct Rope {
  TensorView q;      ///< [B, Hq, T, d], floating.
  TensorView k;      ///< [B, Hk, T, d], floating; need not have q's dtype.
  TensorView cos;    ///< [T, r], [1, T, r] or [B, T, r] with r <= d, floating.
  TensorView sin;    ///< Like cos.
  TensorView q_out;  ///< Output, like q. May be q itself.
  TensorView k_out;  ///< Output, like k. May be k itself.
};

/// With h = r / 2 rounded down, turns each pair (i, i + h) for i < h by column i of the tables, in FP32 with
/// one rounding. Elements from 2h on pass through.
void rope(const Rope& tensors, const RopeOptions& options = {}, const Execution& execution = {});

}  // namespace warpsmith
