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
#include <string_view>
#include <type_traits>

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

template <auto Function>
struct Exported;

template <class Result, class... Parameters, Result (*Function)(Parameters...)>
struct Exported<Function> {
  // NOLINTNEXTLINE(performance-unnecessary-value-param): TVM FFI unpacks arguments into values.
  static Result call(Wire<std::remove_cvref_t<Parameters>>::Type... arguments) {
    try {
      return Function(Wire<std::remove_cvref_t<Parameters>>::convert(arguments)...);
    } catch (const Error& error) {
      throw tvm::ffi::Error(exception_name(error.kind()), error.what(), "");
    }
  }
};

/// Calls `typed` by TVM FFI's C convention, with the arguments kept where selection can hand them to a plug-in.
int call_entry(std::string_view name, const tvm::ffi::Function& typed, const TVMFFIAny* arguments, int count,
               TVMFFIAny* result);

}  // namespace warpsmith::ffi

// The names in it are ones that no exported function would have.
#define WS_EXPORT(name, function)                                                                                  \
  extern "C" TVM_FFI_DLL_EXPORT int __tvm_ffi_##name(void*, const TVMFFIAny* ws_in, int ws_count,                  \
                                                     TVMFFIAny* ws_out) {                                          \
    static const auto kTyped = ::tvm::ffi::Function::FromTyped(::warpsmith::ffi::Exported<function>::call, #name); \
    return ::warpsmith::ffi::call_entry(#name, kTyped, ws_in, ws_count, ws_out);                                   \
  }
