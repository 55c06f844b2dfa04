// Lists cross as lines of text, and a device as its GPU index or -1 for the CPU.

#include <string>
#include <vector>

#include "core/host_values.hpp"
#include "ffi/export.hpp"

namespace warpsmith::ffi {
namespace {

Device device_at(int index) { return index < 0 ? Device{} : Device{DeviceType::kCuda, index}; }

std::string lines(const std::vector<std::string>& items) {
  std::string text;
  for (const std::string& item : items) text += item + "\n";
  return text;
}

int gpu_count() { return static_cast<int>(devices().size()) - 1; }

std::string describe_device(int device) { return describe(device_at(device)); }

std::string list_backends(int device) { return lines(backend_names(device_at(device))); }

std::string list_ops() { return lines(op_names()); }

std::string explain(std::string_view op, int device) {
  const BackendChoice choice = explain_backend(op, device_at(device));
  return lines({choice.backend, choice.reason});
}

bool waits_for_values(int device) { return checks_values(device_at(device)); }

void on_warning(const tvm::ffi::Function& handler) {
  set_warning_handler([handler](const std::string& message) { handler(message); });
}

}  // namespace

WS_EXPORT(built_with_cuda, built_with_cuda)
WS_EXPORT(gpu_count, gpu_count)
WS_EXPORT(why_no_gpu, why_no_gpu)
WS_EXPORT(describe_device, describe_device)
WS_EXPORT(reserve_sms, reserve_sms)
WS_EXPORT(reserved_sms, reserved_sms)
WS_EXPORT(list_backends, list_backends)
WS_EXPORT(list_ops, list_ops)
WS_EXPORT(set_backend, set_backend)
WS_EXPORT(last_backend, last_backend)
WS_EXPORT(explain_backend, explain)
WS_EXPORT(waits_for_values, waits_for_values)
WS_EXPORT(on_warning, on_warning)

}  // namespace warpsmith::ffi
