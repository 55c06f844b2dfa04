#pragma once

#include "quant/encoded.hpp"

namespace warpsmith::quant {

/// The cast that ends another op, which writes all its buffers.
inline Encoded checked_fused_output(const Arguments& check, std::string_view name, const Quantized& tensor,
                                    Index rows, Index columns) {
  check.require(tensor.data && tensor.scales, name, " lacks its data or its scales, expected both");
  check.require(tensor.rows == rows && tensor.columns == columns, name, " has shape [", tensor.rows, ", ",
                tensor.columns, "], expected [", rows, ", ", columns, "]");
  return checked_encoded(check, name, tensor, true);
}

}  // namespace warpsmith::quant
