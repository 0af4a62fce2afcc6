// A real run, as the planner learns from it.
#pragma once

#include <memory>
#include <optional>

#include "common/plan/layouts.hpp"

namespace parorch {

struct Measurement {
  Config config;  ///< A legal layout of its stack, without a command.
  std::shared_ptr<const ModelSpec> model;
  std::optional<double> step_ms;  ///< None if it failed, for want of memory or otherwise.
  std::optional<double> peak_bytes;
  bool oom = false;

  [[nodiscard]] bool is_of_job(const Config& other) const {
    return config.model == other.model && config.ranks == other.ranks &&
           config.global_batch == other.global_batch && config.seq == other.seq &&
           config.dtype == other.dtype && config.fp8 == other.fp8 &&
           config.lora_rank == other.lora_rank;
  }
  [[nodiscard]] bool is_of(const Config& layout) const {
    return is_of_job(layout) && config.offload == layout.offload && keys_apart(config, layout) == 0;
  }
};

}  // namespace parorch
