// From what the user asked of `parorch finetune` to a task, or to a refusal with nothing started.
#pragma once

#include <string>

#include "common/config/options.hpp"
#include "common/finetune/recipe.hpp"
#include "orchestrator/run/task.hpp"

namespace parorch {

/// For timing a config, and refused here.
inline constexpr std::array kTimingKeys = {"command", "params", "repeat", "copies", "duration"};

struct FinetuneRequest {
  Json keys;  ///< Normalized.
  Options options;
  std::filesystem::path out;
  std::string named_model;  ///< As the user wrote it.
};

/// Absolute, and likewise the next.
inline std::filesystem::path checkpoints_folder(const FinetuneRequest& request) {
  return std::filesystem::absolute(request.out) / "checkpoints";
}
std::filesystem::path saved_folder(const FinetuneRequest& request);

struct FinetuneJob {
  RunTask task;
  Recipe recipe;
  std::string summary;  ///< For a person: the data and the steps.
  int steps_an_epoch = 1;
};

/// Reads the tokens once, and writes nothing. Throws InputError.
FinetuneJob plan_finetune(Session& session, const FinetuneRequest& request);

}  // namespace parorch
