#pragma once

// What low-rank adapters need beside plain products. The adapters of one projection share its products: their A's
// lie one under another, and their B's along a diagonal. Each one's rank is padded with zeros to a multiple of 8,
// and R is the sum of those.

#include <cstdint>
#include <span>

#include "warpsmith/backend.hpp"
#include "warpsmith/tensor.hpp"

namespace warpsmith {

/// The matrices may have any floating dtype and any strides.
struct AdapterFactors {
  TensorView a;                   ///< [E, rank, K] with experts, or else [rank, K].
  TensorView b;                   ///< [E, n, rank] or [n, rank].
  std::int64_t first_output = 0;  ///< The row of the packed `b` at which it begins. Other rows get zeros.
  float scale = 1.0F;
};

/// Outputs, contiguous, and without E if there are no experts. The second halves are the first times the scales.
struct PackedAdapters {
  TensorView a;  ///< [2, E, R, K].
  TensorView b;  ///< [2, E, N, R].
};

/// Rounds a projection's adapters into their places.
void pack_adapters(std::span<const AdapterFactors> adapters, const PackedAdapters& packed,
                   const Execution& execution = {});

/// One adapter's dropout of a [T, K] matrix. Element (i, j) takes the 16 bits numbered j % 8 of the Philox draw at
/// offset i · ⌈K / 8⌉ + j / 8, and is dropped if they are less than share · 2^16, rounded. The others are divided
/// by 1 - share. So a mask can be made again, and need not be kept.
struct AdapterDropout {
  std::int64_t rank = 0;
  float share = 0.0F;
  std::uint64_t stream = 0;  ///< Added to the subsequence.
};

struct Dropout {
  TensorView x;             ///< [T, K].
  TensorView random_state;  ///< int64 [2]: a Philox key and subsequence.
  TensorView out;           ///< Output, like x. It may be x.
};

/// Writes the dropped matrix to `out`, or adds it.
void dropout(const Dropout& tensors, const AdapterDropout& adapter, bool accumulate,
             const Execution& execution = {});

/// One matrix is made from the other two. Each adapter has its own ranks of `thin` and `factor`, and its own mask.
enum class DroppedResult : std::uint8_t {
  kThin,    ///< drop(wide) · factorᵀ.
  kFactor,  ///< thinᵀ · drop(wide). It may be float32 beside narrower operands.
  kWide,    ///< The sum of drop(thin · factor) over the adapters.
};

struct DroppedProduct {
  TensorView wide;    ///< [T, K].
  TensorView thin;    ///< [T, R].
  TensorView factor;  ///< [R, K].
  TensorView random_state;
};

/// The products in which adapters meet their dropout. No dropped matrix is written.
void dropped_product(const DroppedProduct& tensors, std::span<const AdapterDropout> adapters, DroppedResult result,
                     const Execution& execution = {});

}  // namespace warpsmith
