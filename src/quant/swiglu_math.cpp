#include "quant/swiglu_math.hpp"

#include <limits>
#include <vector>

#include "core/host_values.hpp"

namespace warpsmith::quant {

RowWeights RowWeights::checked(const Arguments& check, const OptionalTensor& slots, const OptionalTensor& weights,
                               Index rows, bool unique, void* stream) {
  check.require(slots.has_value() == weights.has_value(), "one of slots and weights came alone, expected both");
  const RowWeights result{check("slots", slots).dtype(DType::kInt32).shape({rows}).vector(),
                          as_matrix(check("weights", weights).dtype(DType::kFloat32))};
  check.require(result.weights.size() <= std::numeric_limits<std::int32_t>::max(), "weights has ",
                result.weights.size(), " elements, expected fewer than 2^31");
  if (!slots || !checks_values(slots->device())) return result;

  const HostValues values(result.slots, rows, slots->device(), stream);
  std::vector<bool> named(result.weights.size());
  for (Index row = 0; row < rows; ++row) {
    const Index slot = values.vector().at<std::int32_t>(row);
    if (slot < 0) continue;
    check.require(slot < result.weights.size(), "slots[", row, "] is ", slot, ", expected -1 or one of ",
                  result.weights.size(), " weights");
    check.require(!unique || !named[slot], "slots[", row, "] is ", slot, " again, expected each slot at most once");
    named[slot] = true;
  }
  return result;
}

float checked_limit(const Arguments& check, float limit) {
  check.require(limit >= 0.0F, "limit is ", limit, ", expected 0 or more");
  return std::fabs(limit);  // Never -0.
}

}  // namespace warpsmith::quant
