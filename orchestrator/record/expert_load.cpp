#include "orchestrator/record/expert_load.hpp"

#include <algorithm>
#include <map>
#include <nlohmann/json.hpp>
#include <numeric>

namespace parorch {

void add_expert_load(TrainingRecord& record, const std::vector<Json>& counts_by_rank) {
  std::map<int, std::vector<double>> tokens_by_layer;
  std::int64_t dropped = 0;
  for (const Json& counts : counts_by_rank) {
    for (const Json& layer : counts) {
      const auto chosen = layer.at("chosen").get<std::vector<double>>();
      std::vector<double>& tokens = tokens_by_layer[layer.at("layer").get<int>()];
      tokens.resize(chosen.size());
      std::ranges::transform(tokens, chosen, tokens.begin(), std::plus());
      dropped += layer.at("dropped").get<std::int64_t>();
    }
  }
  double most = 0;
  for (const auto& [layer, tokens] : tokens_by_layer) {
    const double mean =
        std::reduce(tokens.begin(), tokens.end()) / static_cast<double>(tokens.size());
    if (mean > 0) most = std::max(most, std::ranges::max(tokens) / mean);
  }
  if (most == 0) return;
  record.dropped_tokens = dropped;
  record.max_expert_load = most;
}

}  // namespace parorch
