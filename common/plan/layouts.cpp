#include "common/plan/layouts.hpp"

#include <algorithm>
#include <functional>
#include <numeric>

#include "common/base/values.hpp"
#include "common/base/words.hpp"
#include "common/config/resolve.hpp"

namespace parorch {
namespace {

std::vector<int> divisors(int whole) {
  std::vector<int> found;
  for (int small = 1; small <= whole / small; ++small) {
    if (whole % small != 0) continue;
    found.push_back(small);
    if (small != whole / small) found.push_back(whole / small);
  }
  std::ranges::sort(found);
  return found;
}

Strategy unsharded(const Config& config) {
  return config.tp * config.pp > 1 ? Strategy::megatron : Strategy::zero0;
}

std::vector<Strategy> strategies(const Config& config) {
  if (config.dp() <= 1) return {unsharded(config)};
  return {unsharded(config), Strategy::zero1, Strategy::zero2, Strategy::zero3};
}

/// Two chunks a stage, and any number that shares the layers out evenly.
std::vector<int> interleavings(const Config& config, const ModelSpec& model) {
  std::vector<int> counts = {1};
  for (int count = 2; config.pp > 1 && count * config.pp <= model.layers; ++count) {
    if (count == 2 || model.layers % (count * config.pp) == 0) counts.push_back(count);
  }
  return counts;
}

std::vector<int> expert_degrees(const Config& config, const ModelSpec& model) {
  int common = model.has_experts() ? config.dp() : 1;
  for (const LayerSpec& layer : model.layer_pattern) {
    if (layer.experts) common = std::gcd(common, layer.experts->count);
  }
  return divisors(common);
}

}  // namespace

std::vector<Config> legal_layouts(const Config& base, const ModelSpec& model, const Json& fixed) {
  std::vector<Config> layouts = {base};
  const auto vary = [&]<class Value>(const char* key, Value Config::*field, const auto& values_of) {
    if (fixed.contains(key)) return;
    std::vector<Config> varied;
    for (Config& layout : layouts) {
      for (const Value value : values_of(layout)) {
        layout.*field = value;
        varied.push_back(layout);
      }
    }
    layouts = std::move(varied);
  };
  vary("tp", &Config::tp, [](const Config& c) { return divisors(c.ranks); });
  std::erase_if(layouts,
                [&](const Config& c) { return model.layer(0).attention.heads % c.tp != 0; });
  vary("pp", &Config::pp, [](const Config& c) { return divisors(c.ranks / c.tp); });
  std::erase_if(layouts, [&](const Config& c) { return c.dp() == 0 || c.pp > model.layers; });
  vary("ep", &Config::ep, [&](const Config& c) { return expert_degrees(c, model); });
  vary("strategy", &Config::strategy, strategies);
  vary("micro_batch", &Config::micro_batch,
       [](const Config& c) { return divisors(c.replica_batch()); });
  vary("recompute", &Config::recompute, [](const Config&) {
    return std::array{Recompute::none, Recompute::full};
  });
  vary("sequence_parallel", &Config::sequence_parallel, [](const Config& c) {
    return c.tp > 1 ? std::vector<int>{0, 1} : std::vector<int>{0};
  });
  vary("virtual_stages", &Config::virtual_stages,
       [&](const Config& c) { return interleavings(c, model); });
  if (!fixed.contains("grad_dtype")) {
    const Key& key = *find_key("grad_dtype");
    const Site site;
    for (Config& layout : layouts) key.set_default(layout, {fixed, model, site});
  }
  std::erase_if(layouts, [&](const Config& c) { return layout_problem(c, model).has_value(); });
  return layouts;
}

Json layout_keys(const Config& config) {
  const Config usual;
  Json keys = Json::object();
  for (const char* name : {"strategy", "tp", "pp", "ep", "micro_batch", "recompute",
                           "sequence_parallel", "virtual_stages", "offload"}) {
    const Key& key = *find_key(name);
    Json value = key.codec.write(config);
    if (key.set_default != nullptr || value != key.codec.write(usual))
      keys[name] = std::move(value);
  }
  return keys;
}

std::string flags_of(const Json& keys) {
  std::vector<std::string> words;
  for (const auto& item : keys.items()) {
    const std::string flag = flag_of(item.key());
    const Json& value = item.value();
    if (value.is_boolean()) {
      words.push_back(value == true ? flag : flag + "=false");
    } else if (value.is_object()) {
      for (const auto& member : value.items())
        words.push_back(flag + " " + shell_word(member.key() + "=" + plain_text(member.value())));
    } else if (!value.is_null()) {
      words.push_back(flag + " " + shell_word(plain_text(value)));
    }
  }
  return joined(words, " ");
}

}  // namespace parorch
