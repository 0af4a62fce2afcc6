#include "tests/program/layouts.hpp"

#include <fmt/format.h>

#include <numeric>

#include "common/model/family.hpp"
#include "common/model/load.hpp"
#include "common/model/lora.hpp"

namespace parorch::test {
namespace {

ModelSpec shape_like(const std::string& preset, int layers, int heads, int head_dim, int vocab,
                     int positions) {
  ModelSpec model = load_model(preset);
  model.layers = layers;
  model.width = heads * head_dim;
  model.vocab = vocab;
  model.positions = positions;
  LayerSpec& layer = model.layer_pattern.front();
  layer.attention.heads = layer.attention.kv_heads = heads;
  layer.attention.head_dim = head_dim;
  layer.feed_forward.width = 4 * model.width;
  return model;
}

/// A family's first preset, with every size as small as the layout allows.
ModelSpec shrunk(const Family& family, const Config& config, int layers, int kv_heads) {
  const ModelSpec& preset = *find_preset(std::string(family.presets.front().name));
  ModelSpec model = shape_like(preset.name, layers, config.tp, 6, 50, config.seq + 1);
  // The first and the last layer differ wherever any do, or the first two.
  const bool ends_differ = preset.layer(0) != preset.layer(preset.layers - 1);
  model.layer_pattern = {preset.layer(ends_differ ? preset.layers - 1 : 1), preset.layer(0)};
  model.pad_id = std::min(model.pad_id, 1);
  for (LayerSpec& layer : model.layer_pattern) {
    AttentionSpec& attention = layer.attention;
    attention.heads = config.tp;
    attention.kv_heads = attention.latent ? config.tp : kv_heads;
    attention.head_dim = 6;
    attention.window = std::min(attention.window, 3);
    if (attention.rotary) attention.rotary->unrotated = std::min(attention.rotary->unrotated, 2);
    if (attention.latent) {
      attention.latent = {.query_rank = layers % 2 * 5, .kv_rank = 3, .rope_dim = 4};
      attention.value_dim = 4;
    }
    layer.feed_forward.width = std::min(layer.feed_forward.width, 4 * model.width);
    if (!layer.experts) continue;
    layer.experts->count = 4 * config.ep;
    layer.experts->top_k = 2;
    layer.experts->width = 2 * config.tp;
    layer.experts->groups = std::min(layer.experts->groups, 2);
    layer.experts->top_groups = 1;
  }
  if (layers == 1) model.layer_pattern.pop_back();
  return model;
}

}  // namespace

std::vector<Program> Layout::programs() const {
  std::vector<Program> all(config.ranks);
  for (int rank = 0; rank < config.ranks; ++rank) all[rank] = build_step(config, model, rank);
  return all;
}

std::string Layout::name() const {
  return fmt::format(
      "{} strategy {} dp {} cp {} ep {} tp {} pp {} shard_ranks {} virtual {} schedule {} "
      "microbatches {} sp {} recompute {} of {} layers {} LoRA {}",
      model.name, static_cast<int>(config.strategy), config.dp(), config.cp, config.ep, config.tp,
      config.pp, config.shard_group_size(), config.virtual_stages,
      static_cast<int>(config.pipeline_schedule), config.microbatches(), config.sequence_parallel,
      static_cast<int>(config.recompute), config.recompute_layers.value_or(model.layers),
      model.layers, model.lora.has_value());
}

Layout small_layout(Strategy strategy, int dp, int tp, int pp, int microbatches,
                    int virtual_stages) {
  return {{.strategy = strategy,
           .tp = tp,
           .pp = pp,
           .ranks = dp * tp * pp,
           .global_batch = dp * microbatches,
           .micro_batch = 1,
           .seq = 2 * tp,
           .virtual_stages = virtual_stages,
           .bucket_mb = 0},
          shape_like("tiny", pp * virtual_stages, tp, 6, 50, 2 * tp + 1)};
}

Layout with_context(Layout layout, int cp) {
  layout.config.cp = cp;
  layout.config.ranks *= cp;
  layout.config.seq *= cp;
  layout.model.positions *= cp;
  return layout;
}

Layout large_layout(Strategy strategy, int dp, int tp, int pp) {
  return {{.strategy = strategy,
           .tp = tp,
           .pp = pp,
           .ranks = dp * tp * pp,
           .global_batch = 4 * dp * tp * pp,
           .backend = BackendKind::cuda,
           .dtype = DType::bf16,
           .grad_dtype = DType::bf16},
          shape_like("tiny", 24, 16, 128, 50257, 512)};
}

std::vector<Layout> large_job_layouts() {
  std::vector<Layout> layouts;
  for (const int cp : {1, 2, 3, 8, 16, 64}) {
    for (const int dp : {1, 4}) {
      for (const int tp : {1, 2}) {
        for (const int pp : {1, 2, 8}) {
          if (cp * dp * tp * pp > 64) continue;
          // The switches take turns, since all their combinations would take minutes.
          const auto turn = static_cast<int>(layouts.size());
          const auto strategy = static_cast<Strategy>(turn % 4);
          Layout& layout = layouts.emplace_back(with_context(
              small_layout(strategy, dp, tp, pp, pp > 1 ? pp + 1 : 1, pp > 1 ? 1 + turn % 2 : 1),
              cp));
          Config& config = layout.config;
          if (turn % 5 < 3) config.shard_ranks = turn % 2 == 0 ? cp : std::gcd(2, cp * dp);
          config.recompute = static_cast<Recompute>(turn / 2 % 3);
          config.recompute_layers = 1;
          config.sequence_parallel = tp > 1 && turn % 7 < 4;
          if (turn % 7 != 0) config.pipeline_schedule = PipelineSchedule::zero_bubble;
          if (turn % 5 == 1) layout.model.layer_pattern.front().attention.window = 3 * tp;
        }
      }
    }
  }
  return layouts;
}

Layout random_layout(std::mt19937& random) {
  const auto upto = [&](unsigned most) { return 1 + static_cast<int>(random() % most); };
  const auto coin = [&] { return upto(2) == 1; };
  const auto strategy = static_cast<Strategy>(upto(5) - 1);
  const int cp = coin() ? 1 : 1 + upto(2);
  const int dp = upto(cp > 1 ? 2 : 4);
  const int tp = upto(3);
  const int pp = upto(4);
  const int microbatches = upto(5);
  Layout layout =
      with_context(small_layout(strategy, dp, tp, pp, microbatches, pp > 1 ? upto(2) : 1), cp);
  Config& config = layout.config;
  config.sequence_parallel = tp > 1 && coin();
  config.recompute = static_cast<Recompute>(upto(3) - 1);
  if (coin()) config.recompute_layers = upto(3) - 1;
  if (coin()) config.pipeline_schedule = PipelineSchedule::zero_bubble;
  config.clip = coin() ? 1 : 0;
  config.bucket_mb = coin() ? 25 : 0;
  config.dtype = coin() ? DType::bf16 : DType::fp32;
  config.grad_dtype = coin() ? config.dtype : DType::fp32;
  const int layers = layout.model.layers + upto(4) - 1;
  const Family& family = all_families()[random() % all_families().size()];
  const bool has_experts = !family.names.router.empty();
  if (has_experts) {
    config.ep = std::gcd(dp * cp, upto(2) * (coin() ? dp * cp : 1));
    config.routing = coin() ? Routing::learned : Routing::balanced;
    config.capacity_factor = coin() ? 0 : 0.8;
    config.router_loss = coin() ? 0 : 0.01;
  }
  if (coin()) config.shard_ranks = std::gcd(dp * cp, config.ep * upto(3));
  const bool fuses_heads = family.names.query == family.names.key;
  layout.model = shrunk(family, config, layers, fuses_heads || coin() ? tp : 1);
  layout.model.tied = coin();
  if (upto(4) == 1)
    layout.model.lora = {.rank = 2, .alpha = 4, .modules = lora_modules(layout.model, {})};
  const bool zenflow_runs = !has_experts && !layout.model.lora;
  if (coin()) config.offload = zenflow_runs && coin() ? Offload::zenflow : Offload::optimizer;
  config.pin_memory = coin();
  config.overlap_step = coin();
  config.update_interval = upto(3);
  config.select_interval = coin() ? config.update_interval : 0;
  config.full_warm_up_rounds = upto(2) - 1;
  config.topk_ratio = 0.3;
  return layout;
}

}  // namespace parorch::test
