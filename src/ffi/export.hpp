#pragma once

// WS_EXPORT(name, function) exports a function written in the library's own types through TVM FFI. Only
// views, scalars and strings cross, since only TVM FFI's C ABI is stable.
//
// A function that takes tensors is an entry, which plug-ins may stand in for, unless its name ends in `_bytes`.
// They get its arguments by the names that its parameters have, which cmake/list_entries.py reads at build time.

#include <tvm/ffi/container/tensor.h>
#include <tvm/ffi/error.h>
#include <tvm/ffi/function.h>
#include <tvm/ffi/optional.h>
#include <tvm/ffi/string.h>

#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <type_traits>
#include <utility>

#include "core/plugin.hpp"
#include "warpsmith/warpsmith.hpp"

namespace warpsmith::ffi {

TensorView to_view(const tvm::ffi::TensorView& tensor);

/// The caller's current stream on the device of `tensor`, with `backend`.
Execution execution_on(const TensorView& tensor, std::string_view backend);

/// The Python exception class for an error.
const char* exception_name(ErrorKind kind);

/// How a parameter of type T crosses: as `Type`, turned back by `convert`.
template <class T>
struct Wire {
  using Type = T;
  static T convert(const T& value) { return value; }
};

template <>
struct Wire<TensorView> {
  using Type = tvm::ffi::TensorView;
  static TensorView convert(const Type& tensor) { return to_view(tensor); }
};

template <>
struct Wire<std::string_view> {
  using Type = tvm::ffi::String;
  static std::string_view convert(const Type& text) { return {text.data(), text.size()}; }
};

template <class T>
struct Wire<std::optional<T>> {
  using Type = tvm::ffi::Optional<typename Wire<T>::Type>;
  static std::optional<T> convert(const Type& value) {
    if (!value.has_value()) return std::nullopt;
    return Wire<T>::convert(value.value());
  }
};

/// The arguments of one call, by TVM FFI's C convention.
struct Packed {
  std::string_view name;
  std::span<const tvm::ffi::AnyView> values;

  void require_count(std::size_t count) const;
  [[noreturn]] void refuse(std::size_t index, const std::string& expected) const;

  // Kept out of line, since a copy for each argument of each entry takes the compiler minutes.
  template <class T>
  [[nodiscard, gnu::noinline]] T get(std::size_t index) const {
    auto value = values[index].try_cast<T>();
    if (!value.has_value()) refuse(index, tvm::ffi::TypeTraits<T>::TypeStr());
    return *std::move(value);
  }
};

template <auto Function>
struct Exported;

template <class Result, class... Parameters, Result (*Function)(Parameters...)>
struct Exported<Function> {
  static tvm::ffi::Any call(const Packed& packed) {
    packed.require_count(sizeof...(Parameters));
    if constexpr (std::is_void_v<Result>) {
      unpack(packed, std::index_sequence_for<Parameters...>());
      return {};
    } else {
      return unpack(packed, std::index_sequence_for<Parameters...>());
    }
  }

 private:
  template <class Parameter>
  using WireOf = Wire<std::remove_cvref_t<Parameter>>;

  // One expression, so that what `get` returns outlives the views of it.
  template <std::size_t... Indices>
  static Result unpack([[maybe_unused]] const Packed& packed, std::index_sequence<Indices...> /*indices*/) {
    return Function(WireOf<Parameters>::convert(packed.get<typename WireOf<Parameters>::Type>(Indices))...);
  }
};

/// Calls `function` with the arguments kept where selection can hand them to a plug-in, and reports its errors.
int call_entry(std::string_view name, tvm::ffi::Any (*function)(const Packed&), const TVMFFIAny* arguments,
               int count, TVMFFIAny* result);

}  // namespace warpsmith::ffi

// The names in it are ones that no exported function would have.
#define WS_EXPORT(name, function)                                                                           \
  extern "C" TVM_FFI_DLL_EXPORT int __tvm_ffi_##name(void*, const TVMFFIAny* ws_in, int ws_count,           \
                                                     TVMFFIAny* ws_out) {                                   \
    return ::warpsmith::ffi::call_entry(#name, ::warpsmith::ffi::Exported<function>::call, ws_in, ws_count, \
                                        ws_out);                                                            \
  }
