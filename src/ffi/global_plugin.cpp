#include "ffi/global_plugin.hpp"

#include <tvm/ffi/container/tensor.h>
#include <tvm/ffi/error.h>
#include <tvm/ffi/string.h>

#include <algorithm>
#include <sstream>
#include <utility>
#include <vector>

#include "core/base.hpp"

namespace warpsmith::ffi {
namespace {

using tvm::ffi::Any;
using tvm::ffi::AnyView;
using tvm::ffi::Function;

const Entry& require_entry(std::string_view name) {
  const auto found = std::ranges::find(entries(), name, &Entry::name);
  if (found != entries().end()) return *found;
  std::string names;
  for (const Entry& entry : entries()) names += concat(names.empty() ? "" : ", ", entry.name);
  fail(ErrorKind::kValue, "entry is '", name, "', expected one of: ", names);
}

// A bare DLTensor cannot become a tensor in Python, so it goes as a tensor object that owns nothing.
Any as_object(const DLTensor& view) {
  auto* const managed = new DLManagedTensor{view, nullptr, [](DLManagedTensor* self) { delete self; }};
  return tvm::ffi::Tensor::FromDLPack(managed);
}

/// The arguments of a call as a plug-in gets them.
class Forwarded {
 public:
  Forwarded(const EntryCall& call, const Entry& entry) {
    if (call.count != entry.count) {
      fail(ErrorKind::kBackend, entry.name, " has ", call.count, " arguments, but ", entry.count, " are listed");
    }
    views_.reserve(call.count);
    for (int index = 0; index < call.count; ++index) {
      if (index == entry.backend_index) continue;
      const AnyView argument = static_cast<const AnyView*>(call.arguments)[index];
      const bool bare = argument.type_index() == kTVMFFIDLTensorPtr;
      views_.push_back(bare ? AnyView(objects_.emplace_back(as_object(*argument.cast<DLTensor*>()))) : argument);
    }
  }

  /// The device, each tensor's dtype and rank, each flag and string, and which arguments are absent. Sizes and
  /// numbers are left out, so that a program has few configurations however its batches vary.
  [[nodiscard]] std::string configuration(Device device) const {
    std::string key = std::to_string(device.index);
    for (const AnyView& argument : views_) {
      key += ',';
      if (argument.type_index() == kTVMFFINone) {
        key += '-';
      } else if (argument.type_index() == kTVMFFIBool) {
        key += argument.cast<bool>() ? 'y' : 'n';
      } else if (const auto tensor = argument.try_cast<DLTensor*>()) {
        const DLDataType dtype = (*tensor)->dtype;
        key += {static_cast<char>(dtype.code), static_cast<char>(dtype.bits), static_cast<char>((*tensor)->ndim)};
      } else if (const auto text = argument.try_cast<tvm::ffi::String>()) {
        key.append(text->data(), text->size());
      }
    }
    return key;
  }

  [[nodiscard]] Any call(const Function& function) const {
    Any result;
    function.CallPacked(views_.data(), static_cast<int>(views_.size()), &result);
    return result;
  }

 private:
  std::vector<Any> objects_;
  std::vector<AnyView> views_;
};

}  // namespace

GlobalPlugin::GlobalPlugin(std::string_view functions) {
  std::istringstream lines{std::string(functions)};
  for (std::string line; std::getline(lines, line);) {
    const std::size_t equals = line.find('=');
    if (equals == std::string::npos) {
      fail(ErrorKind::kValue, "functions has the line '", line, "', expected 'entry=global name'");
    }
    const Entry& entry = require_entry(line.substr(0, equals));
    slots_[entry.name].entry = &entry;
    slots_[entry.name].global = line.substr(equals + 1);
  }
  if (slots_.empty()) fail(ErrorKind::kValue, "functions is empty, expected one for at least one entry");
}

GlobalPlugin::Resolved GlobalPlugin::Slot::find(const std::string& configuration) {
  const std::scoped_lock lock(mutex);
  const auto [place, added] = configurations.try_emplace(configuration);
  Resolved& resolved = place->second;
  if (added) {
    resolved.function = Function::GetGlobal(global);
    if (!resolved.function) resolved.failure = concat("TVM FFI has no global function '", global, "'");
  }
  return resolved;
}

void GlobalPlugin::Slot::keep(const std::string& configuration, Resolved resolved) {
  const std::scoped_lock lock(mutex);
  std::swap(configurations[configuration], resolved);
}

Plugin::Answer GlobalPlugin::offer(const EntryCall& call, Device device) {
  const auto found = slots_.find(call.entry);
  if (found == slots_.end()) return {concat("it has no function for ", call.entry)};
  Slot& slot = found->second;
  const Forwarded arguments(call, *slot.entry);
  const std::string configuration = arguments.configuration(device);
  const Resolved resolved = slot.find(configuration);
  if (!resolved.function) return {resolved.failure, true};

  Any result;
  try {
    result = arguments.call(*resolved.function);
    if (result.type_index() == kTVMFFIFunction) {
      const auto kernel = result.cast<Function>();
      slot.keep(configuration, {kernel});
      result = arguments.call(kernel);
    }
  } catch (const tvm::ffi::Error& error) {
    if (error.kind() != "CompileError") throw;
    const std::string failure = concat("it failed to load or compile: ", error.message());
    slot.keep(configuration, {.failure = failure});
    return {failure, true};
  }

  if (const auto reason = result.try_cast<tvm::ffi::String>()) {
    return {reason->empty() ? "it declines" : std::string(*reason)};
  }
  if (result != nullptr) {
    fail(ErrorKind::kType, "the plug-in function '", slot.global, "' returned ", result.GetTypeKey(),
         ", expected nothing, or a reason to decline");
  }
  ++slot.calls;
  return {};
}

std::vector<Plugin::Tally> GlobalPlugin::tallies() const {
  std::vector<Tally> found;
  found.reserve(slots_.size());
  for (const auto& [entry, slot] : slots_) found.push_back({std::string(entry), slot.calls});
  return found;
}

}  // namespace warpsmith::ffi
