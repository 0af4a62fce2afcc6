#include "common/config/lora_keys.hpp"

#include <fmt/format.h>

#include "common/base/error.hpp"
#include "common/base/words.hpp"
#include "common/model/lora.hpp"

namespace parorch {
namespace {

std::vector<std::string> targeted_modules(const Resolved& run) {
  return at_place("lora_targets:",
                  [&] { return lora_modules(run.model, run.config.lora_targets); });
}

/// A record's config has all four keys, so they may be given together if they agree.
LoraSpec stored_adapter(const Resolved& run) {
  const Config& config = run.config;
  if (!run.given.contains("model"))
    throw InputError("adapter needs --model, the one that it was trained on");
  LoraSpec lora = read_adapter(config.adapter, run.model);
  const auto agree = [&](const char* key, bool same, const auto& its) {
    if (same || !run.given.contains(key)) return;
    throw InputError(fmt::format("adapter {} sets {} to {}; leave {} out", config.adapter, key, its,
                                 flag_of(key)));
  };
  agree("lora_rank", config.lora_rank == lora.rank, lora.rank);
  agree("lora_alpha", config.lora_alpha == lora.alpha, lora.alpha);
  agree("lora_targets", targeted_modules(run) == lora.modules,
        joined(lora_targets(run.model, lora), ","));
  return lora;
}

}  // namespace

void apply_lora_keys(Resolved& run) {
  const Config& config = run.config;
  if ((config.adapter.empty() && config.lora_rank == 0) || !run.knows_model()) return;
  try {
    if (!config.adapter.empty()) {
      run.model.lora = stored_adapter(run);
      return;
    }
    run.model.lora = {.rank = config.lora_rank,
                      .alpha = config.lora_alpha > 0 ? config.lora_alpha : 2.0 * config.lora_rank,
                      .modules = targeted_modules(run)};
  } catch (const InputError& error) {
    if (config.command.empty()) throw;
    run.model_problem = error.what();
  }
}

}  // namespace parorch
