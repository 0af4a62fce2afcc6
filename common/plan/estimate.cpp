#include "common/plan/estimate.hpp"

#include <algorithm>
#include <limits>

#include "common/plan/few_microbatches.hpp"
#include "common/plan/stage_load.hpp"
#include "common/train/pipeline.hpp"

namespace parorch {
namespace {

Parameters parameters_of(const std::vector<TensorSpec>& tensors) {
  Parameters sum;
  for (const TensorSpec& tensor : tensors)
    sum.add({1, tensor.frozen ? 0.0 : 1.0}, static_cast<double>(tensor.count()));
  return sum;
}

void add_work(Work& sum, const Work& work, double times) {
  sum.forward.add(work.forward, times);
  sum.backward.add(work.backward, times);
  sum.host_ms += times * work.host_ms;
  sum.kept_bytes += times * work.kept_bytes;
}

void add_layers(StageLoad& load, const LayerWork& layer, int count, const LayoutContext& layout) {
  const Config& config = layout.config;
  const int to_recompute = config.recompute == Recompute::full
                               ? config.recompute_layers.value_or(std::numeric_limits<int>::max())
                               : 0;
  const int recomputed = std::clamp(to_recompute - load.layers, 0, count);
  add_work(load.work, layer.recomputed, recomputed);
  add_work(load.work, layer.plain, count - recomputed);
  load.weight_gradient_ms += (count - recomputed) * layer.weight_gradient_ms;
  load.layers += count;
  load.working_bytes = std::max(load.working_bytes, layer.working_bytes);
  load.dense.add(layer.dense, count);
  load.experts.add(layer.experts, count);
  Parameters all;
  if (config.shard_group_size() > 1 || layout.stack.fp32_parameters) all.add(layer.dense, 1);
  if (layout.expert_holders() > 1 || layout.stack.fp32_parameters) all.add(layer.experts, 1);
  if (all.all > load.largest_layer.all) load.largest_layer = all;
}

}  // namespace

Estimator::Estimator(const Config& config, const ModelSpec& model, const Hardware& hardware)
    : model_(model),
      hardware_(hardware),
      stack_(stack_of(config)),
      node_size_(node_size(config, hardware)),
      costs_(hardware, config.dtype, node_size_),
      embedding_(parameters_of(embedding_tensors(model))),
      head_(parameters_of(head_tensors(model))) {
  for (double* overlap : {&stack_.data_overlap, &stack_.tensor_overlap, &stack_.context_overlap,
                          &stack_.expert_overlap, &stack_.pipeline_overlap})
    *overlap = config.overlap ? *overlap : 0;
  for (int layer = 0; layer < std::min<int>(model.layers, std::ssize(model.layer_pattern));
       ++layer) {
    const auto known = std::ranges::find(kinds_, model.layer(layer), &LayerShape::spec);
    kind_of_.push_back(static_cast<int>(known - kinds_.begin()));
    if (known == kinds_.end()) kinds_.emplace_back(model, layer);
  }
}

const Estimator::Stages& Estimator::stages_of(const Config& config) {
  Stages& stages = stages_[{config.pp, config.virtual_stages}];
  if (!stages.empty()) return stages;
  stages.resize(config.pp);
  const std::vector<Chunk> chunks = split_layers(config, model_);
  const auto count = static_cast<int>(chunks.size());
  const bool even = stack_.even_stages && model_.layers % count == 0;
  for (int chunk = 0, layer = 0; chunk < count; ++chunk) {
    auto& runs = stages[chunk % config.pp];
    for (const int end = layer + (even ? model_.layers / count : chunks[chunk].layers); layer < end;
         ++layer) {
      const int kind = kind_of_[layer % kind_of_.size()];
      if (runs.empty() || runs.back().first != kind) runs.emplace_back(kind, 0);
      ++runs.back().second;
    }
  }
  return stages;
}

int Estimator::stage_layers(const Config& config) {
  int most = 0;
  for (const auto& runs : stages_of(config)) {
    int layers = 0;
    for (const auto& [kind, count] : runs) layers += count;
    most = std::max(most, layers);
  }
  return most;
}

Estimate Estimator::estimate(const Config& config) {
  const WorkModel work(config, model_, stack_, hardware_, costs_, node_size_);
  const LayoutContext layout{config, stack_, hardware_, costs_, work};
  std::vector<LayerWork> layers;
  layers.reserve(kinds_.size());
  for (const LayerShape& kind : kinds_) layers.push_back(work.layer(kind));

  Estimate estimate;
  const double microbatches = config.microbatches();
  // One microbatch through all the stages, and the rest at the pace of the slowest.
  double through_ms = 0;
  double slowest_ms = 0;
  double deferred_ms = 0;
  double once_ms = 0;
  double head_ms = 0;
  for (const auto& runs : stages_of(config)) {
    StageLoad load{.index = static_cast<int>(estimate.stages.size())};
    for (const auto& [kind, count] : runs) add_layers(load, layers[kind], count, layout);
    const bool last = load.index == config.pp - 1;
    if (load.index == 0 || (last && model_.tied))
      load.embedding_and_head.add(embedding_, 1.0 / config.tp);
    if (last) {
      const HeadWork head = work.head();
      load.embedding_and_head.add(head_, 1.0 / config.tp);
      add_work(load.work, {head.work.forward, head.work.backward, head.work.host_ms}, 1);
      head_ms = head.work.forward.total() + head.work.backward.total();
      load.loss_bytes = head.work.kept_bytes + head.logit_bytes;
    }
    const StageTime time = stage_time(load, layout);
    estimate.stages.push_back(stage_memory(load, layout));
    estimate.time.add(time.microbatch, microbatches / config.pp);
    estimate.time.add(time.once, 1.0 / config.pp);
    through_ms += time.microbatch.total();
    slowest_ms = std::max(slowest_ms, time.microbatch.total());
    once_ms = std::max(once_ms, time.once.total());
    if (load.index > 0) deferred_ms += load.weight_gradient_ms;
  }
  if (config.pp == 1) return estimate;

  double filling_ms = through_ms - slowest_ms;
  if (config.pipeline_schedule == PipelineSchedule::zero_bubble) {
    // A weight gradient that is put off leaves the path through the stages, and fills a gap too.
    // Under selective recompute our engine has room for fewer of them.
    const double room = config.recompute == Recompute::selective && stack_.is_own() ? 0.5 : 1;
    filling_ms -= (1 + room * std::min(1.0, (microbatches - 1) / (config.pp - 1))) * deferred_ms;
    through_ms -= deferred_ms;
  }
  const double chunks = config.virtual_stages;
  // With fewer microbatches than stages, interleaving has nothing to fill the gaps with.
  const double passes_ms =
      std::max(microbatches * slowest_ms + std::max(0.0, filling_ms) / chunks,
               chunks > 1 ? through_ms + (microbatches - 1) * slowest_ms / chunks : 0);
  // The stages take their chunks in step, so all wait while the last one also runs the head.
  const double lopsided_ms =
      chunks > 1
          ? microbatches * std::max(0.0, head_ms - slowest_ms / chunks) * (1 - 1.0 / config.pp)
          : 0;
  const double step_ms = passes_ms + lopsided_ms +
                         2 * (config.pp - 1) * stack_.pipeline_overlap * work.message_ms() +
                         once_ms;
  estimate.time[Cause::bubble] = std::max(0.0, step_ms - estimate.time.total());
  return estimate;
}

Prediction prediction_of(const Estimate& estimate, const Config& config, const Hardware& hardware) {
  const CauseTimes& time = estimate.time;
  return with_memory_verdict(estimate.stages,
                             {.step_ms = time.total(),
                              .exposed_communication_ms = time.sum(Cause::tensor, Cause::data),
                              .bubble_ms = time[Cause::messages] + time[Cause::bubble],
                              .offload_ms = time[Cause::offload]},
                             config, hardware);
}

Prediction predict_in_stack(const Config& config, const ModelSpec& model,
                            const Hardware& hardware) {
  if (stack_of(config).is_own()) return predict_quickly(config, model, hardware);
  return prediction_of(Estimator(config, model, hardware).estimate(config), config, hardware);
}

}  // namespace parorch
