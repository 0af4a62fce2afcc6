#include "tests/program/layouts.hpp"

#include <fmt/format.h>

#include "common/model/load.hpp"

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

}  // namespace

std::vector<Program> Layout::programs() const {
  std::vector<Program> all(config.ranks);
  for (int rank = 0; rank < config.ranks; ++rank) all[rank] = build_step(config, model, rank);
  return all;
}

std::string Layout::name() const {
  return fmt::format("strategy {} dp {} tp {} pp {} virtual {} microbatches {} sp {} layers {}",
                     static_cast<int>(config.strategy), config.dp(), config.tp, config.pp,
                     config.virtual_stages, config.microbatches(), config.sequence_parallel,
                     model.layers);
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

Layout random_layout(std::mt19937& random) {
  const auto upto = [&](unsigned most) { return 1 + static_cast<int>(random() % most); };
  const auto coin = [&] { return upto(2) == 1; };
  const auto strategy = static_cast<Strategy>(upto(5) - 1);
  const int dp = upto(3);
  const int tp = upto(3);
  const int pp = upto(4);
  const int microbatches = upto(5);
  Layout layout = small_layout(strategy, dp, tp, pp, microbatches, pp > 1 ? upto(2) : 1);
  Config& config = layout.config;
  config.sequence_parallel = tp > 1 && coin();
  config.recompute = coin() ? Recompute::full : Recompute::none;
  config.clip = coin() ? 1 : 0;
  config.bucket_mb = coin() ? 25 : 0;
  config.dtype = coin() ? DType::bf16 : DType::fp32;
  config.grad_dtype = coin() ? config.dtype : DType::fp32;
  const int layers = layout.model.layers + upto(4) - 1;
  layout.model = shape_like(coin() ? "llama2-7b" : "tiny", layers, tp, 6, 50, 2 * tp + 1);
  layout.model.tied = coin();
  if (coin()) config.offload = coin() ? Offload::optimizer : Offload::zenflow;
  config.pin_memory = coin();
  config.overlap_step = coin();
  config.update_interval = upto(3);
  config.select_interval = coin() ? config.update_interval : 0;
  config.full_warm_up_rounds = upto(2) - 1;
  config.topk_ratio = 0.3;
  return layout;
}

}  // namespace parorch::test
