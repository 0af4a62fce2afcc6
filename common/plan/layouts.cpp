#include "common/plan/layouts.hpp"

#include <algorithm>
#include <functional>

#include "common/base/values.hpp"
#include "common/base/words.hpp"
#include "common/config/resolve.hpp"
#include "common/model/inventory.hpp"
#include "common/plan/predict.hpp"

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

/// The parts of a model's state that ZeRO leaves on each rank.
double kept(const Config& config, Strategy from) {
  const bool sharded = config.strategy >= from && config.strategy != Strategy::megatron;
  return sharded ? 1.0 / config.dp() : 1;
}

double stage_parameters(const Config& config, const ModelSpec& model) {
  return static_cast<double>(parameter_count(model)) / config.tp / config.pp;
}

double trainable_share(const ModelSpec& model) {
  return model.lora ? static_cast<double>(trainable_count(model)) /
                          static_cast<double>(parameter_count(model))
                    : 1;
}

double bytes_of(DType type) { return static_cast<double>(size_of(type)); }

/// For each parameter, on the device, and likewise the next.
double gradient_bytes(const Config& config) {
  const bool leave_at_once = config.offload != Offload::none && config.microbatches() == 1 &&
                             (config.offload == Offload::optimizer || config.clip <= 0);
  return leave_at_once ? 0 : bytes_of(config.grad_dtype);
}

double optimizer_bytes(const Config& config) {
  if (config.offload == Offload::optimizer) return 0;
  if (config.offload == Offload::zenflow)
    return bytes_of(config.grad_dtype) + 12 * config.topk_ratio;
  return config.dtype == DType::bf16 ? 10 : 8;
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
  for (const char* name : {"strategy", "tp", "pp", "micro_batch", "recompute", "sequence_parallel",
                           "virtual_stages", "offload"}) {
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

std::int64_t rough_arena_bytes(const Config& config, const ModelSpec& model) {
  const double state =
      bytes_of(config.dtype) * kept(config, Strategy::zero3) +
      trainable_share(model) * (gradient_bytes(config) * kept(config, Strategy::zero2) +
                                optimizer_bytes(config) * kept(config, Strategy::zero1));
  // In elements for each token and layer.
  const double residual = 1.0 * model.width / (config.sequence_parallel ? config.tp : 1);
  const auto inner_of = [&](int layer) { return inner_activations(model, layer); };
  const double inner = static_cast<double>(model.sum_over_layers(inner_of)) / model.layers;
  const double block = 4 * residual + inner / config.tp;
  const double layers = 1.0 * model.layers / config.pp * std::min(config.microbatches(), config.pp);
  const double saved =
      config.recompute == Recompute::full ? (layers - 1) * residual + block : layers * block;
  return std::llround(
      std::min(1e18, stage_parameters(config, model) * state +
                         saved * config.micro_batch * config.seq * bytes_of(config.dtype)));
}

double rough_step_ms(const Config& config, const ModelSpec& model, const Hardware& hardware) {
  const int node = node_size(config, hardware);
  const CostModel costs(hardware, config.dtype, node);
  const double parameters = stage_parameters(config, model);
  const double tokens = 1.0 * config.micro_batch * config.seq;
  const double layers = 1.0 * model.layers / config.pp;
  const double trainable = parameters * trainable_share(model);
  const double passes = (config.recompute == Recompute::full ? 2.7 : 2) + trainable / parameters;
  const double residual_bytes = tokens * model.width * bytes_of(config.dtype);
  const double norm_bytes = 10 * residual_bytes / (config.sequence_parallel ? config.tp : 1);
  // A pass over a layer is about 8 kernels, and a microbatch adds to every gradient.
  double microbatch_ms =
      passes * layers * (7 * costs.nominal_ms({}) + costs.nominal_ms({.bytes = norm_bytes})) +
      costs.nominal_ms({.flops = 2 * passes * parameters * tokens,
                        .bytes = trainable * bytes_of(config.grad_dtype)});
  if (config.tp > 1) {
    microbatch_ms += passes * layers *
                     costs.transfer_ms({Exchange::all_reduce, config.tp, residual_bytes},
                                       std::min(config.tp, node));
  }
  const double turns = config.microbatches() + (config.pp - 1.0) / config.virtual_stages;
  const auto data_ms = [&](double count, DType type) {
    return costs.transfer_ms({Exchange::all_gather, config.dp(), count * bytes_of(type)},
                             std::clamp(node / config.tp, 1, config.dp()));
  };
  // Communication that comes with every microbatch can hide behind all of them; the rest, behind
  // about one.
  double each_ms = 0;
  double once_ms = 0;
  (kept(config, Strategy::zero2) < 1 ? each_ms : once_ms) += data_ms(trainable, config.grad_dtype);
  if (kept(config, Strategy::zero3) < 1) {
    each_ms += 2 * data_ms(parameters, config.dtype);
  } else {
    once_ms +=
        data_ms(trainable, kept(config, Strategy::zero1) < 1 ? config.dtype : config.grad_dtype);
  }
  const double update_bytes = 26 * trainable * kept(config, Strategy::zero1);
  double update_ms = config.offload == Offload::none ? costs.nominal_ms({.bytes = update_bytes})
                                                     : update_bytes / hardware.host_gb_per_s / 1e6;
  if (config.offload == Offload::zenflow) update_ms /= config.update_interval;
  return turns * std::max(microbatch_ms + hardware.contention * each_ms, each_ms) +
         std::max(hardware.contention * once_ms, once_ms - microbatch_ms) + update_ms;
}

std::int64_t rough_instructions(const Config& config, const ModelSpec& model) {
  // Laying out a layer's parameters costs as much as two microbatches through it.
  constexpr std::int64_t kEachLayer = 36;
  return kEachLayer * (model.layers + config.pp) * (config.microbatches() + 2);
}

}  // namespace parorch
