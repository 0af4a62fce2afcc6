// This machine: its cores, its GPUs and the workers beside parorch. The orchestrator loads no
// driver, so it asks a worker, or else parorch-gpus, at most once and only when the answer matters.
#pragma once

#include <array>
#include <filesystem>
#include <nlohmann/json.hpp>
#include <optional>
#include <string>
#include <vector>

#include "common/config/keys.hpp"

namespace parorch {

struct Gpu {
  std::string handle;  ///< What selects it in CUDA_VISIBLE_DEVICES: an index or a UUID.
  std::string name;    ///< Empty where the driver does not answer.
  std::int64_t memory_bytes = 0;
};

class Host {
 public:
  struct Worker {
    std::vector<Gpu> gpus;
    Json versions = Json::object();
    std::string problem;
    bool only_named = false;  ///< Nothing but CUDA_VISIBLE_DEVICES speaks of these GPUs.
  };

  Host();

  [[nodiscard]] const std::vector<int>& cores() const { return cores_; }
  const std::vector<Gpu>& gpus() { return worker(BackendKind::cuda).gpus; }

  /// For resolving these normalized keys here. GPUs that are present count even if the built-in
  /// worker cannot use them, so that a run says so and does not slip to the CPU.
  Site site(const Json& keys);

  [[nodiscard]] static std::filesystem::path worker_path(BackendKind backend);

  /// Throws InputError if the worker is not there. Unlike the next, this holds for other nodes too.
  static void require_built(BackendKind backend);

  /// The record's `machine.parorch`: the version, and the builds of parorch and of the worker.
  static Json release(BackendKind backend);

  /// Asks the worker, whether or not there seems to be a GPU.
  static Worker describe(BackendKind backend);

  /// Why the built-in engine cannot run, with the remedy; empty if it can.
  const std::string& worker_problem(BackendKind backend) { return worker(backend).problem; }

  /// The record's `machine` as far as it is known before a run. Its `kind` is equal on hosts with
  /// equal hardware and software.
  Json machine(BackendKind backend);

 private:
  const Worker& worker(BackendKind backend);
  static Worker describe_cuda();

  std::vector<int> cores_;
  std::array<std::optional<Worker>, 2> workers_;
};

}  // namespace parorch
