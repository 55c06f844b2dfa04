#pragma once

#include "core/operands.hpp"
#include "core/target.hpp"

namespace warpsmith {

/// out[j] = the sum of column j of the dense matrix `partials`, in a fixed order. Zeros if it has no rows.
void launch_column_sum(const Target& target, const float* partials, Index rows, Index width, const Vector& out);

/// The same for a matrix of 2 · `width` columns, with an output for each half. Either may be absent.
void launch_column_sums(const Target& target, const float* partials, Index rows, Index width, const Vector& first,
                        const Vector& second);

}  // namespace warpsmith
