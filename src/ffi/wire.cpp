#include "ffi/wire.hpp"

#include <tvm/ffi/container/array.h>
#include <tvm/ffi/container/tensor.h>
#include <tvm/ffi/function.h>

#include <array>
#include <bit>
#include <charconv>

namespace warpsmith::ffi {
namespace {

DType to_dtype(DLDataType type) {
  struct Known {
    DLDataTypeCode code;
    int bits;
    DType dtype;
  };
  constexpr auto kKnown = std::to_array<Known>({{kDLBfloat, 16, DType::kBFloat16},
                                                {kDLFloat, 32, DType::kFloat32},
                                                {kDLFloat, 16, DType::kFloat16},
                                                {kDLInt, 64, DType::kInt64},
                                                {kDLInt, 32, DType::kInt32},
                                                {kDLUInt, 8, DType::kUInt8},
                                                {kDLFloat, 64, DType::kFloat64},
                                                {kDLFloat8_e4m3fn, 8, DType::kFloat8E4M3},
                                                {kDLBool, 8, DType::kBool}});
  for (const Known& known : kKnown) {
    if (type.code == known.code && type.bits == known.bits && type.lanes == 1) return known.dtype;
  }
  return DType::kOther;
}

Device to_device(DLDevice device) {
  if (device.device_type == kDLCUDA) return {DeviceType::kCuda, device.device_id};
  if (device.device_type == kDLCPU || device.device_type == kDLCUDAHost) return {};
  fail(ErrorKind::kValue, "a tensor has DLPack device type ", device.device_type, ", expected CPU or CUDA");
}

TensorView to_view(const tvm::ffi::TensorView& tensor) {
  const auto rank = static_cast<std::size_t>(tensor.ndim());
  char* const base = static_cast<char*>(tensor.data_ptr());
  return {base == nullptr ? nullptr : base + tensor.byte_offset(), to_dtype(tensor.dtype()),
          to_device(tensor.device()), std::span(tensor.shape().data(), rank),
          std::span(tensor.strides().data(), rank)};
}

}  // namespace

void Reader::require_count(std::size_t count) const {
  if (values_.size() != count)
    fail(ErrorKind::kType, function_, ": ", values_.size(), " arguments came, expected ", count);
}

bool Reader::skips_none() {
  if (values_[index_].type_index != kTVMFFINone) return false;
  ++index_;
  return true;
}

void Reader::refuse(const std::string& expected) const {
  const std::string came = tvm::ffi::AnyView::CopyFromTVMFFIAny(values_[index_]).GetTypeKey();
  fail(ErrorKind::kType, function_, ": argument ", index_, " is ", came, ", expected ", expected);
}

template <class T>
T Reader::next() {
  auto value = tvm::ffi::AnyView::CopyFromTVMFFIAny(values_[index_]).try_cast<T>();
  if (!value.has_value()) refuse(tvm::ffi::TypeTraits<T>::TypeStr());
  ++index_;
  return *std::move(value);
}

template bool Reader::next();
template int Reader::next();
template Index Reader::next();
template std::uint64_t Reader::next();
template float Reader::next();
template double Reader::next();
template tvm::ffi::Function Reader::next();

template <>
TensorView Reader::next() {
  return to_view(next<tvm::ffi::TensorView>());
}

template <>
TensorList Reader::next() {
  TensorList views;
  for (const tvm::ffi::Tensor& tensor : next<tvm::ffi::Array<tvm::ffi::Tensor>>()) views.push_back(to_view(tensor));
  return views;
}

std::vector<std::vector<TVMFFIAny>> Reader::next_tuples() {
  std::vector<std::vector<TVMFFIAny>> tuples;
  for (const auto& tuple : next<tvm::ffi::Array<tvm::ffi::Array<tvm::ffi::Any>>>()) {
    std::vector<TVMFFIAny>& members = tuples.emplace_back();
    for (const tvm::ffi::Any& member : tuple) members.push_back(tvm::ffi::AnyView(member).CopyToTVMFFIAny());
  }
  return tuples;
}

template <>
IndexList Reader::next() {
  const auto values = next<tvm::ffi::Array<Index>>();
  return {values.begin(), values.end()};
}

template <>
std::string_view Reader::next() {
  const TVMFFIAny& value = values_[index_];
  std::string_view text;
  if (value.type_index == kTVMFFIRawStr) {
    text = value.v_c_str;
  } else if (value.type_index == kTVMFFISmallStr) {
    text = {&value.v_bytes[0], value.small_str_len};
  } else if (value.type_index == kTVMFFIStr) {
    const TVMFFIByteArray* const bytes = TVMFFIBytesGetByteArrayPtr(value.v_obj);
    text = {bytes->data, bytes->size};
  } else {
    refuse("str");
  }
  ++index_;
  return text;
}

/// A format crosses as its members in order, each an unsigned number with a space after it. The floor is its bits.
template <>
QuantFormat Reader::next() {
  const auto text = next<std::string_view>();
  std::size_t start = 0;
  const auto read = [&]<class T>(T& member) {
    std::uint32_t number = 0;
    const char* const end = std::to_address(text.end());
    const auto [stop, error] = std::from_chars(std::to_address(text.begin() + start), end, number);
    if (error != std::errc{} || stop == end) fail(ErrorKind::kValue, "'", text, "' is not a format's key");
    start = text.size() - (end - stop) + 1;
    if constexpr (std::is_same_v<T, float>) {
      member = std::bit_cast<float>(number);
    } else {
      member = static_cast<T>(number);
    }
  };
  QuantFormat f;
  [&](auto&... members) { (read(members), ...); }(f.element, f.block_rows, f.block_columns, f.rule, f.scale_type,
                                                  f.layout, f.transposed_data, f.transposed_scales, f.square,
                                                  f.amax_floor, f.amax_per_row, f.fast_math, f.stochastic,
                                                  f.hadamard, f.hadamard_signs);
  return f;
}

std::vector<std::string> declared_names(std::string_view list) {
  std::vector<std::string> names;
  for (std::size_t end = 0; end != std::string_view::npos; list.remove_prefix(end + 1)) {
    end = list.find(',');
    const std::string_view declaration = list.substr(0, end);
    names.emplace_back(declaration.substr(declaration.rfind(' ') + 1));
  }
  return names;
}

}  // namespace warpsmith::ffi
