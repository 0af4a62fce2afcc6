#include "orchestrator/host/host.hpp"

#include <fmt/format.h>
#include <unistd.h>

#include "common/base/error.hpp"
#include "common/base/text.hpp"
#include "common/base/values.hpp"
#include "common/base/words.hpp"
#include "orchestrator/host/capture.hpp"
#include "orchestrator/host/cores.hpp"
#include "orchestrator/host/environment.hpp"

namespace parorch {
namespace {

namespace fs = std::filesystem;

/// Those that this user may open.
std::size_t nvidia_device_files() {
  constexpr int kMostDevices = 64;
  std::size_t count = 0;
  for (int i = 0; i < kMostDevices; ++i) {
    if (access(fmt::format("/dev/nvidia{}", i).c_str(), R_OK | W_OK) == 0) ++count;
  }
  return count;
}

/// The device files may not be made until the first use; the last is WSL's.
bool has_nvidia_driver() {
  return access("/dev/nvidiactl", F_OK) == 0 || access("/proc/driver/nvidia", F_OK) == 0 ||
         access("/dev/dxg", F_OK) == 0;
}

/// CUDA reads the list up to the first entry that names no device.
std::vector<std::string> named_devices(const std::string& list) {
  std::vector<std::string> handles;
  for (const std::string& entry : split(list, ',')) {
    const bool is_index = entry.find_first_not_of(" 0123456789") == std::string::npos;
    if (!is_index && !entry.starts_with("GPU-") && !entry.starts_with("MIG-")) break;
    handles.push_back(entry);
  }
  return handles;
}

std::string remedy_for(const std::string& problem) {
  const auto says = [&](const char* words) { return problem.find(words) != std::string::npos; };
  if (says("GLIBCXX") || says("CXXABI"))
    return "An older libstdc++ comes first in LD_LIBRARY_PATH; unload that compiler's module";
  if (says("GLIBC_"))
    return "It was built on a newer system; build it on this one, or with PARORCH_DEPS=conda";
  if (says("shared libraries") || says("undefined symbol"))
    return "Load the module that the build had for that library, or add its folder to "
           "LD_LIBRARY_PATH";
  return "Run it with --describe to see for yourself, and on a GPU node try nvidia-smi";
}

// Many GPUs without persistence mode take tens of seconds.
constexpr double kDescribeDeadlineS = 60;

std::vector<Gpu> gpus_in(const Json& description) {
  std::vector<Gpu> gpus;
  for (const Json& device : description.value("devices", Json::array()))
    gpus.push_back({"", device.value("name", ""), device.value("memory_bytes", std::int64_t{0})});
  return gpus;
}

/// A user's own program can use GPUs that the built-in engine cannot.
std::vector<Gpu> gpus_of_driver() {
  const fs::path lister = own_program().replace_filename("parorch-gpus");
  if (!fs::exists(lister)) return {};
  const Json json = Json::parse(capture({lister}, kDescribeDeadlineS).out, nullptr, false);
  return json.is_object() ? gpus_in(json) : std::vector<Gpu>();
}

}  // namespace

Host::Host() : cores_(usable_cores()) {}

fs::path Host::worker_path(BackendKind backend) {
  return own_program().replace_filename(backend == BackendKind::cuda ? "parorch-worker-cuda"
                                                                     : "parorch-worker-cpu");
}

void Host::require_built(BackendKind backend) {
  const std::string path = worker_path(backend);
  if (access(path.c_str(), X_OK) == 0) return;
  throw InputError(fmt::format(
      "{} is not there, so the built-in engine cannot run; scripts/quickstart builds it in a "
      "checkout, with {}",
      path, backend == BackendKind::cuda ? "the CUDA toolkit and NCCL" : "OpenBLAS and Gloo"));
}

Json Host::release(BackendKind backend) {
  return {{"version", PARORCH_VERSION},
          {"build", build_id("/proc/self/exe")},
          {"worker_build", build_id(worker_path(backend))}};
}

Host::Worker Host::describe(BackendKind backend) {
  const std::string path = worker_path(backend);
  Captured answer;
  try {
    require_built(backend);
    answer = capture({path, "--describe"}, kDescribeDeadlineS);
  } catch (const std::runtime_error& error) {
    return {.problem = error.what()};
  }
  const Json json = Json::parse(answer.out, nullptr, false);
  if (!answer.problem.empty() || !json.is_object()) {
    const std::string said = answer.problem.empty() ? "it printed no description" : answer.problem;
    return {.problem = fmt::format("{} does not start: {}. {}", path, said, remedy_for(said))};
  }
  Worker worker{.versions = json.value("versions", Json::object())};
  if (const Json problem = json.value("problem", Json()); !problem.is_null())
    worker.problem = plain_text(problem);
  if (backend == BackendKind::cuda) worker.gpus = gpus_in(json);
  return worker;
}

Host::Worker Host::describe_cuda() {
  const auto list = variable("CUDA_VISIBLE_DEVICES");
  const std::vector<std::string> named = named_devices(list.value_or(""));
  const bool has_driver = has_nvidia_driver();
  if (list ? named.empty() : !has_driver) return {};

  Worker worker = describe(BackendKind::cuda);
  if (worker.gpus.empty() && !worker.problem.empty()) worker.gpus = gpus_of_driver();
  if (worker.gpus.empty() && (!has_driver || !worker.problem.empty())) {
    const std::size_t files = nvidia_device_files();
    worker.gpus.resize(list ? named.size() : files);
    // A worker that ran has seen the driver, and gives its versions along with the problem.
    worker.only_named = files == 0 && (worker.problem.empty() || worker.versions.empty());
    if (worker.problem.empty())
      worker.problem = "CUDA_VISIBLE_DEVICES names GPUs, but there is no NVIDIA driver";
  }
  for (std::size_t i = 0; i < worker.gpus.size(); ++i) {
    worker.gpus[i].handle = i < named.size() ? named[i] : std::to_string(i);
  }
  return worker;
}

const Host::Worker& Host::worker(BackendKind backend) {
  std::optional<Worker>& known = workers_.at(static_cast<std::size_t>(backend));
  if (!known) known = backend == BackendKind::cuda ? describe_cuda() : describe(backend);
  return *known;
}

Site Host::site(const Json& keys) {
  Site site{.cores = static_cast<int>(cores_.size()), .in_allocation = in_slurm_allocation()};
  if (keys.value("backend", Json()) == "cpu") return site;
  const Worker& cuda = worker(BackendKind::cuda);
  const bool outside = !keys.value("command", Json()).is_null();
  if (outside || !cuda.only_named) site.gpus = static_cast<int>(cuda.gpus.size());
  return site;
}

Json Host::machine(BackendKind backend) {
  const Worker& described = worker(backend);
  const std::string cpu = cpu_name();
  const long cores = sysconf(_SC_NPROCESSORS_ONLN);
  const Json builds = release(backend);
  const Gpu gpu = described.gpus.empty() ? Gpu() : described.gpus.front();
  const Json kind = {backend, cpu, cores, gpu.name, gpu.memory_bytes, described.versions, builds};
  return {{"kind", hash_text(plain_text(kind))},
          {"hosts", Json::array({node_name()})},
          {"cpu", cpu},
          {"cores", cores},
          {"usable_cores", cores_.size()},
          {"devices", Json::array()},
          {"versions", described.versions},
          {"parorch", builds}};
}

}  // namespace parorch
