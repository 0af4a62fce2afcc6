#include "common/train/step.hpp"

#include <map>
#include <utility>

#include "common/train/layers/block.hpp"
#include "common/train/layers/embedding.hpp"
#include "common/train/layers/head.hpp"
#include "common/train/pipeline.hpp"

namespace parorch {
namespace {

/// Walks one stage's schedule, and has the model emit each task.
class StepWriter {
 public:
  StepWriter(Program& program, const Config& config, const ModelSpec& model, const Mesh& mesh)
      : config_(config),
        chunks_(split_layers(config, model)),
        actions_(schedule_stage(chunks_, config.pp, config.microbatches(), mesh.pipeline().index)),
        builder_(program, config.overlap),
        store_(builder_, config, mesh, make_buckets(config, model, mesh, chunks_)),
        casts_(builder_, config.microbatches() > 1),
        context_{builder_, store_, config, model, mesh, casts_},
        rotary_(context_),
        batch_(context_),
        embedding_(context_),
        head_(context_, batch_) {}

  void write() {
    for (const Action& action : actions_) {
      if (action.kind == Action::Kind::compute) announce(action.task);
    }
    for (const Action& action : actions_) act(action);
    builder_.label = {Phase::update};
    head_.total_loss();
    store_.finish();
    casts_.finish();
  }

 private:
  [[nodiscard]] bool is_last(int chunk) const { return chunk + 1 == std::ssize(chunks_); }
  [[nodiscard]] int block_unit(int layer) const {
    return store_.unit_of(Role::attention_out, layer);
  }
  [[nodiscard]] int table_unit() const { return store_.unit_of(Role::table, kNoLayer); }
  [[nodiscard]] int head_unit() const { return store_.unit_of(Role::final_norm, kNoLayer); }

  /// The layers of a task, in the order that it passes them.
  [[nodiscard]] std::vector<int> layers_of(const Task& task) const {
    const Chunk& chunk = chunks_[task.chunk];
    std::vector<int> layers(chunk.layers);
    for (int i = 0; i < chunk.layers; ++i) {
      layers[i] = chunk.first_layer + (task.backward() ? chunk.layers - 1 - i : i);
    }
    return layers;
  }

  void announce(const Task& task) {
    if (task.pass == Task::Pass::weight_gradients) return;
    if (!task.backward() && task.chunk == 0) store_.expect(table_unit());
    if (task.backward() && is_last(task.chunk)) store_.expect(head_unit());
    for (const int layer : layers_of(task)) store_.expect(block_unit(layer));
  }

  /// The tensor ranks have the same residual stream, unless it is sequence-parallel. Each then
  /// passes only its part on, over its own link, and the next stage gathers them.
  [[nodiscard]] Tensor message_of(const Tensor& passing) const {
    const Axis tensor = context_.mesh.tensor();
    if (config_.sequence_parallel || passing.count % tensor.size != 0) return passing;
    return passing.part(tensor.index, tensor.size);
  }

  void act(const Action& action) {
    const Task& task = action.task;
    builder_.label = {task.backward() ? Phase::backward : Phase::forward, task.microbatch};
    // A microbatch is in one place at a time, so one tensor a microbatch is all that is in passing.
    Tensor& passing = passing_[task.microbatch];
    switch (action.kind) {
      case Action::Kind::receive:
        passing = context_.activation(context_.residual_count());
        builder_.communicate(
            op::Receive{Group::pipeline, message_of(passing), action.peer, action.tag});
        break;
      case Action::Kind::compute:
        compute(task, passing);
        break;
      case Action::Kind::send:
        builder_.communicate(
            op::Send{Group::pipeline, message_of(passing), action.peer, action.tag});
        break;
    }
  }

  void compute(const Task& task, Tensor& passing) {
    if (task.pass == Task::Pass::weight_gradients) {
      weight_gradients(task);
      return;
    }
    const bool received = task.backward() ? !is_last(task.chunk) : task.chunk > 0;
    if (received && message_of(passing) != passing)
      builder_.communicate(op::AllGather{Group::tensor, message_of(passing), passing});
    context_.positions = batch_.positions(task.microbatch);
    passing = task.backward() ? backward(task, passing) : forward(task, passing);
  }

  Tensor forward(const Task& task, Tensor x) {
    if (task.chunk == 0) {
      store_.acquire(table_unit());
      x = embedding_.forward(batch_.inputs(task.microbatch));
    }
    for (const int layer : layers_of(task)) {
      builder_.label.layer = layer;
      store_.acquire(block_unit(layer));
      x = Block(context_, rotary_, layer).forward(x, saved_[{task.microbatch, layer}]);
    }
    return x;
  }

  /// The last chunk takes its own forward output in place of a gradient.
  Tensor backward(const Task& task, Tensor grad) {
    if (is_last(task.chunk)) {
      store_.acquire(head_unit());
      grad = head_.forward_backward(grad, task.microbatch);
      const bool embedding_follows = context_.model.tied && config_.pp == 1;
      if (!embedding_follows) store_.gradients_ready(head_unit());
      bound_gradient_stream();
    }
    const Chunk& chunk = chunks_[task.chunk];
    bool unit_is_pending = false;
    for (const int layer : layers_of(task)) {
      store_.acquire(block_unit(layer));
      const Block block(context_, rotary_, layer);
      Block::Saved saved = saved_.extract({task.microbatch, layer}).mapped();
      const bool recomputed = layer < chunk.first_layer + chunk.recomputed_layers;
      if (recomputed) {
        builder_.label = {Phase::recompute, task.microbatch, layer};
        saved = block.recompute(saved.input());
      }
      builder_.label = {Phase::backward, task.microbatch, layer};
      // A recomputed layer's weight gradients would hold all that recomputing saves.
      if (chunk.deferred_cost > 0 && !recomputed) {
        context_.pending = &pending_[{task.microbatch, layer}];
        unit_is_pending = true;
      }
      grad = block.backward(saved, grad);
      if (layer == chunk.first_layer || block_unit(layer - 1) != block_unit(layer)) {
        if (std::exchange(unit_is_pending, false))
          context_.pending = &pending_[{task.microbatch, layer}];
        context_.schedule([this, layer] { store_.gradients_ready(block_unit(layer)); });
      }
      context_.pending = nullptr;
      bound_gradient_stream();
    }
    builder_.label.layer = kNoLayer;
    if (task.chunk == 0) {
      embedding_.backward(batch_.inputs(task.microbatch), grad);
      store_.gradients_ready(table_unit());
    }
    return grad;
  }

  void weight_gradients(const Task& task) {
    for (const int layer : layers_of(task)) {
      const auto pending = pending_.extract({task.microbatch, layer});
      if (!pending) continue;
      builder_.label.layer = layer;
      for (const auto& emit : pending.mapped()) emit();
      bound_gradient_stream();
    }
  }

  /// Weight gradients may trail by one block; any further, and they would hold its activations.
  void bound_gradient_stream() {
    builder_.join(std::exchange(trailing_, builder_.latest(Stream::gradient)));
  }

  const Config& config_;
  std::vector<Chunk> chunks_;
  std::vector<Action> actions_;
  Builder builder_;
  ParameterStore store_;
  Fp8Casts casts_;
  LayerContext context_;
  RotaryTables rotary_;
  TokenBatch batch_;
  Embedding embedding_;
  Head head_;
  std::map<int, Tensor> passing_;
  std::map<std::pair<int, int>, Block::Saved> saved_;  ///< By microbatch and layer, as is the next.
  std::map<std::pair<int, int>, WeightGradients> pending_;
  int trailing_ = -1;
};

}  // namespace

Program build_step(const Config& config, const ModelSpec& model, int rank) {
  const Mesh mesh(config, rank);
  Program program;
  program.rank = rank;
  StepWriter(program, config, model, mesh).write();
  for (const Instruction& instruction : program.step) {
    const std::optional<Group> group = group_of(instruction.op);
    if (group && program.members(*group).empty()) {
      program.groups.at(static_cast<std::size_t>(*group)) = mesh.members(*group);
    }
  }
  return program;
}

}  // namespace parorch
