#pragma once

// How values cross TVM FFI. Only views, scalars and strings do, since only its C ABI is stable, so a record crosses
// as its members in order.

#include <tvm/ffi/any.h>

#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <tuple>
#include <type_traits>
#include <vector>

#include "core/base.hpp"
#include "warpsmith/warpsmith.hpp"

namespace warpsmith::ffi {

using TensorList = std::vector<TensorView>;
using IndexList = std::vector<Index>;
using OptionalFormat = std::optional<QuantFormat>;

/// Hands out the arguments of one call in turn. Views of them last as long as the call.
class Reader {
 public:
  Reader(std::string_view function, std::span<const TVMFFIAny> values) : function_(function), values_(values) {}

  void require_count(std::size_t count) const;

  /// Takes the next argument if it is None.
  bool skips_none();

  /// Takes a list of tuples, and returns the members of each.
  std::vector<std::vector<TVMFFIAny>> next_tuples();
  [[nodiscard]] std::string_view function() const { return function_; }

  /// wire.cpp has one for each type that is a single argument.
  template <class T>
  T next();

 private:
  [[noreturn]] void refuse(const std::string& expected) const;

  std::string_view function_;
  std::span<const TVMFFIAny> values_;
  std::size_t index_ = 0;
};

template <>
TensorView Reader::next();
template <>
TensorList Reader::next();
template <>
IndexList Reader::next();
template <>
std::string_view Reader::next();
template <>
QuantFormat Reader::next();

/// One argument, with its type as Python would write it.
struct Parameter {
  std::string name;
  std::string type;
};
using Parameters = std::vector<Parameter>;

/// The last word of each of a list of declarations or names, which the preprocessor has made a string.
std::vector<std::string> declared_names(std::string_view list);

/// `kCount` arguments make a T, which `read` takes and `describe` lists.
template <class T>
struct Wire {
  static constexpr std::size_t kCount = 1;
  static T read(Reader& reader) { return reader.next<T>(); }
  static void describe(const std::string& name, Parameters& list) { list.push_back({name, type_name()}); }

 private:
  static const char* type_name() {
    if (std::is_same_v<T, bool>) return "bool";
    if (std::is_integral_v<T>) return "int";
    if (std::is_floating_point_v<T>) return "float";
    if (std::is_same_v<T, TensorView>) return "Tensor";
    if (std::is_same_v<T, TensorList>) return "list[Tensor]";
    if (std::is_same_v<T, IndexList>) return "list[int]";
    return std::is_same_v<T, QuantFormat> ? "QuantFormat" : "str";
  }
};

template <class T>
struct Wire<std::optional<T>> {
  static constexpr std::size_t kCount = 1;
  static_assert(Wire<T>::kCount == 1, "None stands for one argument");

  static std::optional<T> read(Reader& reader) {
    if (reader.skips_none()) return std::nullopt;
    return Wire<T>::read(reader);
  }
  static void describe(const std::string& name, Parameters& list) {
    Wire<T>::describe(name, list);
    list.back().type += " | None";
  }
};

/// Several values in a row: a function's parameters, or a record's members.
template <class... Ts>
struct Sequence {
  static constexpr std::size_t kCount = (Wire<std::remove_cvref_t<Ts>>::kCount + ... + 0);

  /// Braces read them from left to right.
  template <class Aggregate = std::tuple<std::remove_cvref_t<Ts>...>>
  static Aggregate read([[maybe_unused]] Reader& reader) {
    return Aggregate{Wire<std::remove_cvref_t<Ts>>::read(reader)...};
  }
  static void describe(std::string_view declarations, Parameters& list) {
    const std::vector<std::string> names = declared_names(declarations);
    auto name = names.begin();
    (Wire<std::remove_cvref_t<Ts>>::describe(*name++, list), ...);
  }
};

/// WS_RECORD specialises it.
template <class T>
struct Members;

template <class T>
concept Record = requires { Members<T>::kNames; };

template <Record T>
struct Wire<T> {
  using Types = decltype(Members<T>::types(std::declval<T&>()));
  static constexpr std::size_t kCount = Types::kCount;
  static T read(Reader& reader) { return Types::template read<T>(reader); }
  static void describe(const std::string& /*name*/, Parameters& list) { Types::describe(Members<T>::kNames, list); }
};

/// A list of records is one argument, with a tuple for each.
template <Record T>
struct Wire<std::vector<T>> {
  static constexpr std::size_t kCount = 1;

  static std::vector<T> read(Reader& reader) {
    std::vector<T> records;
    for (const std::vector<TVMFFIAny>& members : reader.next_tuples()) {
      Reader inner(reader.function(), members);
      inner.require_count(Wire<T>::kCount);
      records.push_back(Wire<T>::read(inner));
    }
    return records;
  }
  static void describe(const std::string& name, Parameters& list) { list.push_back({name, "list[tuple]"}); }
};

/// A record whose arguments' names start with its own. A member called `self` has that name alone.
template <class T>
struct Prefixed : T {};

template <class T>
struct Wire<Prefixed<T>> {
  static constexpr std::size_t kCount = Wire<T>::kCount;
  static Prefixed<T> read(Reader& reader) { return {Wire<T>::read(reader)}; }
  static void describe(const std::string& name, Parameters& list) {
    Wire<T>::describe(name, list);
    for (Parameter& member : std::span(list).last(kCount)) {
      member.name = member.name == "self" ? name : concat(name, "_", member.name);
    }
  }
};

template <class... Ts>
Sequence<Ts...> sequence_of(const Ts&... /*members*/) {
  return {};
}

}  // namespace warpsmith::ffi

/// Lets the aggregate `Type` cross, with these names for all its members. It must stand in warpsmith::ffi.
#define WS_RECORD(Type, ...)                                 \
  template <>                                                \
  struct Members<Type> {                                     \
    static constexpr std::string_view kNames = #__VA_ARGS__; \
    static auto types(const Type& record) {                  \
      const auto& [__VA_ARGS__] = record;                    \
      return sequence_of(__VA_ARGS__);                       \
    }                                                        \
  };
