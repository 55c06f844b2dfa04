#pragma once

#include <algorithm>
#include <array>

#include "core/parallel.hpp"
#include "formats/elements.hpp"

namespace warpsmith {

/// out[j] = the sum over the rows of `terms_of(row)(j)`, for a tensor of the shape of `like`. Threads take bands of
/// columns, so each sum runs over the rows in order whatever their number.
template <class TermsOf>
void sum_columns(const Rows& like, const Vector& out, const TermsOf& terms_of) {
  constexpr Index kBand = 64;
  parallel_for(ceil_div(like.width, kBand), like.count * kBand, [&](Index band) {
    const Index first = band * kBand;
    const Index columns = std::min(kBand, like.width - first);
    std::array<double, kBand> sums{};
    for (Index row = 0; row < like.count; ++row) {
      const auto term = terms_of(row);
      for (Index j = 0; j < columns; ++j) sums[j] += term(first + j);
    }
    for (Index j = 0; j < columns; ++j) store_float(out, first + j, static_cast<float>(sums[j]));
  });
}

}  // namespace warpsmith
