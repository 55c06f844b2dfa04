// Lists cross as lines of text.

#include <memory>
#include <string>

#include "core/base.hpp"
#include "ffi/export.hpp"
#include "ffi/global_plugin.hpp"

namespace warpsmith::ffi {
namespace {

// `lowest` and `highest` are compute capabilities, which mean nothing on the CPU. `missing` is empty, or a module
// that the plug-in needs and that is not installed.
void add(std::string_view name, std::string_view op, std::string_view functions, std::string_view device,
         int lowest, int highest, std::string_view missing, int rank) {
  if (device != "cpu" && device != "cuda") {
    fail(ErrorKind::kValue, "device is '", device, "', expected 'cpu' or 'cuda'");
  }
  const Capability capability =
      device == "cpu" ? Capability{.missing = missing} : Capability{DeviceType::kCuda, lowest, highest, missing};
  add_plugin(op, {name, capability, rank}, std::make_shared<GlobalPlugin>(functions));
}

// A line for each function of each plug-in: name, op, device, rank, entry, and the calls that it has run.
std::string list_plugins() {
  const Registrations plugins = registrations();
  if (!plugins) return {};
  std::string text;
  for (const auto& [op, backend, plugin] : *plugins) {
    const char* const device = backend->capability.device == DeviceType::kCpu ? "cpu" : "cuda";
    for (const auto& [entry, calls] : plugin->tallies()) {
      text += concat(backend->name, " ", op, " ", device, " ", backend->rank, " ", entry, " ", calls, "\n");
    }
  }
  return text;
}

std::string list_entries() {
  std::string text;
  for (const Entry& entry : entries()) text += concat(entry.name, "(", entry.parameters, ")\n");
  return text;
}

}  // namespace

WS_EXPORT(add_plugin, add)
WS_EXPORT(remove_plugin, remove_plugin)
WS_EXPORT(list_plugins, list_plugins)
WS_EXPORT(list_entries, list_entries)

}  // namespace warpsmith::ffi
