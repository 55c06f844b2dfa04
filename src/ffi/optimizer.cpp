#include "ffi/records.hpp"

namespace warpsmith::ffi {
namespace {

struct Lists {
  TensorList parameters;
  TensorList gradients;
  TensorList exp_avgs;
  TensorList exp_avg_sqs;
  TensorList steps;
  IndexList keys;

  void require_count(std::size_t size) const {
    if (size != parameters.size()) {
      fail(ErrorKind::kValue, "adamw: a list has ", size, " items, expected ", parameters.size());
    }
  }

  [[nodiscard]] std::vector<AdamWTensors> tensors() const {
    for (const std::size_t size :
         {gradients.size(), exp_avgs.size(), exp_avg_sqs.size(), steps.size(), keys.size()}) {
      require_count(size);
    }
    std::vector<AdamWTensors> all;
    all.reserve(parameters.size());
    for (std::size_t i = 0; i < parameters.size(); ++i) {
      all.push_back({parameters[i], gradients[i], exp_avgs[i], exp_avg_sqs[i], steps[i],
                     static_cast<std::uint64_t>(keys[i])});
    }
    return all;
  }
};

/// A parameter's place in its casts.
struct Place {
  OptionalTensor copy;
  Index first_row;
  Index rows;  ///< Of the whole casts.
  Prefixed<Cast> rowwise;
  Prefixed<Cast> columnwise;
};

void update(std::span<const AdamWTensors> tensors, const AdamWOptions& options, std::string_view backend) {
  if (!tensors.empty()) adamw(tensors, options, execution_on(tensors.front().parameter, backend));
}

}  // namespace

WS_RECORD(Lists, parameters, gradients, exp_avgs, exp_avg_sqs, steps, keys)
WS_RECORD(Place, copy, first_row, rows, rowwise, columnwise)
WS_RECORD(AdamWOptions, lr, beta1, beta2, eps, weight_decay, device_lr, grad_scale, found_inf)

WS_ENTRY(adamw, const Lists& lists, const AdamWOptions& options, std::string_view backend) {
  update(lists.tensors(), options, backend);
}

WS_ENTRY(adamw_quantize, const Lists& lists, const std::vector<Place>& places, const AdamWOptions& options,
         std::string_view backend) {
  lists.require_count(places.size());
  std::vector<AdamWTensors> tensors = lists.tensors();
  for (std::size_t i = 0; i < places.size(); ++i) {
    const auto& [copy, first_row, rows, rowwise, columnwise] = places[i];
    const Index columns = tensors[i].parameter.rank() == 0 ? 1 : tensors[i].parameter.size(-1);
    tensors[i].casts = {copy, rowwise.of_shape(rows, columns), columnwise.of_shape(rows, columns), first_row};
  }
  update(tensors, options, backend);
}

}  // namespace warpsmith::ffi
