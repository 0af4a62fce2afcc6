#include "orchestrator/plan/probe.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <chrono>
#include <numeric>

#include "common/base/error.hpp"
#include "common/base/words.hpp"
#include "common/model/load.hpp"
#include "common/train/step.hpp"
#include "orchestrator/host/cores.hpp"
#include "orchestrator/plan/calibration.hpp"
#include "orchestrator/record/speed.hpp"
#include "orchestrator/run/resources.hpp"
#include "orchestrator/run/runner.hpp"

namespace parorch {
namespace {

struct Shape {
  Activation activation;  ///< The rest of the architecture is GPT-2's with GELU, else Llama's.
  int width, head_dim, layers, vocab;
  int micro_batch, seq, microbatches;
  int experts = 0;
};

constexpr Activation kGelu = Activation::gelu_tanh;
constexpr Activation kGated = Activation::silu;

// Any first few of these cover the range, for a machine too slow for all.
constexpr std::array<Shape, 16> kGpuShapes = {{
    {kGelu, 1024, 64, 8, 40000, 6, 512, 1},
    {kGated, 3072, 128, 3, 24000, 1, 1536, 2},
    {kGelu, 3072, 128, 4, 24000, 3, 1024, 1},
    {kGelu, 512, 64, 10, 40000, 4, 256, 2},
    {kGated, 1536, 64, 6, 100000, 2, 1536, 1},
    {kGelu, 1536, 128, 8, 40000, 12, 1024, 1},
    {kGelu, 4608, 128, 3, 16000, 2, 384, 1},
    {kGelu, 1280, 80, 8, 40000, 1, 768, 1},
    {kGated, 3584, 128, 3, 24000, 2, 3072, 1},
    {kGelu, 2304, 128, 6, 24000, 3, 512, 2},
    {kGelu, 3840, 80, 3, 16000, 6, 768, 1},
    {kGelu, 512, 64, 10, 60000, 24, 512, 1},
    {kGelu, 1024, 64, 10, 60000, 1, 384, 1},
    {kGelu, 1792, 64, 8, 24000, 2, 3072, 2},
    {kGated, 2304, 64, 6, 60000, 1, 768, 1},
    {kGelu, 6144, 128, 2, 16000, 5, 512, 2},
}};

constexpr std::array<Shape, 8> kCpuShapes = {{
    {kGelu, 192, 48, 3, 3000, 2, 96, 1},
    {kGated, 384, 48, 2, 3000, 1, 192, 2},
    {kGelu, 96, 12, 4, 700, 3, 48, 2},
    {kGelu, 640, 80, 1, 6000, 1, 384, 1},
    {kGelu, 320, 40, 2, 20000, 3, 96, 2},
    {kGated, 128, 16, 3, 1500, 2, 320, 1},
    {kGelu, 48, 6, 6, 300, 3, 24, 1},
    {kGelu, 896, 56, 1, 4000, 1, 192, 2},
}};

/// Small blocks and a large table give each collective two sizes.
constexpr Shape kGpuWireShape = {kGelu, 256, 64, 4, 400000, 1, 128, 1};
constexpr Shape kGpuMessageShape = {kGelu, 2048, 128, 2, 256, 16, 512, 4};
constexpr Shape kCpuWireShape = {kGelu, 64, 16, 8, 60000, 1, 4, 1};
constexpr Shape kCpuMessageShape = {kGelu, 64, 64, 2, 64, 256, 8, 8};

/// With an expert for each rank. Its ids and its rows give the all-to-all two sizes.
constexpr Shape kGpuExpertShape = {kGated, 2048, 128, 2, 256, 16, 512, 2};
constexpr Shape kCpuExpertShape = {kGated, 64, 16, 2, 64, 256, 8, 2};

/// Their state is several times any cache, and most of it in one bucket.
constexpr Shape kGpuHostShape = {kGelu, 1024, 64, 2, 128000, 1, 64, 1};
constexpr Shape kCpuHostShape = {kGelu, 128, 64, 1, 100000, 1, 4, 1};

ModelSpec model_of(const Shape& shape) {
  const bool gated = shape.activation == kGated;
  ModelSpec model = *find_preset(gated ? "llama2-7b" : "tiny");
  model.name = fmt::format("width {}, {} × {} tokens", shape.width, shape.micro_batch, shape.seq);
  model.layers = shape.layers;
  model.width = shape.width;
  model.vocab = shape.vocab;
  model.positions = shape.seq;
  for (LayerSpec& layer : model.layer_pattern) {
    AttentionSpec& attention = layer.attention;
    attention.heads = shape.width / shape.head_dim;
    attention.kv_heads = gated ? attention.heads / 4 : attention.heads;
    attention.head_dim = shape.head_dim;
    layer.feed_forward.width = (gated ? 3 : 4) * shape.width;
    if (shape.experts == 0) continue;
    layer.experts = {.count = shape.experts, .top_k = 2, .width = shape.width / 8};
    layer.feed_forward.width = 0;
  }
  return model;
}

class Probe {
 public:
  Probe(Session& session, Json keys, std::filesystem::path log_dir)
      : session_(session), keys_(std::move(keys)), log_dir_(std::move(log_dir)) {
    keys_["model"] = "tiny";
    const Site site = session.host.site(keys_);
    // A processor is probed as it is used by the smallest parallel run.
    if (resolve_defaults(keys_, site).config.backend == BackendKind::cpu && site.cores > 1)
      keys_.emplace("ranks", 2 * keys_.value("nodes", 1));
    const RunTask task = resolve_task(session, keys_);
    check_runnable(session, {task});
    require_startable(session, task);
    place_ = task.run.config;
    keys_["threads"] = place_.threads;
    if (timing_is_shared(place_, site.gpus, site.cores)) {
      throw InputError(
          fmt::format("{} ranks on a node would share a device or a core, and slow "
                      "each other; probe with fewer --ranks",
                      ranks_per_node(place_)));
    }
    start_profile();
  }

  Hardware measure(double seconds) {
    const auto began = std::chrono::steady_clock::now();
    // A probed fabric is a latency and a bandwidth that hold as they were fitted, so the built-in
    // profile's corrections of it go.
    NcclModel& nccl = hardware_.nccl;
    if (ranks_per_node(place_) > 1) {
      hardware_.inside_node = measure_fabric(ranks_per_node(place_), 1);
      hardware_.pcie_gb_per_s = nccl.ramp_us = nccl.nvls_gb_per_s = 0;
      hardware_.sources["inside_node"] = fmt::format("probed on {} ranks", ranks_per_node(place_));
    }
    if (place_.nodes > 1) {
      hardware_.between_nodes = measure_fabric(place_.nodes, place_.nodes);
      nccl = {.nvls_gb_per_s = nccl.nvls_gb_per_s};
      hardware_.nics_per_node = measure_adapters();
      hardware_.sources["between_nodes"] = fmt::format("probed on {} nodes", place_.nodes);
    }
    int shapes = 0;
    for (const Shape& shape : hardware_.gpu ? std::span<const Shape>(kGpuShapes) : kCpuShapes) {
      const std::chrono::duration<double> spent = std::chrono::steady_clock::now() - began;
      if (shapes >= 2 && spent.count() > seconds) break;
      if (measure_shape(shape, shapes == 0)) ++shapes;
    }
    if (shapes == 0) throw std::runtime_error("too little memory is free for any of the models");
    fit_rates(hardware_);
    hardware_.take_data_sheet();
    measure_host();
    if (hardware_.gpu && grouped_bytes_ > 0)
      hardware_.communicator_bytes = std::max<std::int64_t>(0, grouped_bytes_ - alone_bytes_);
    hardware_.library_bytes = alone_bytes_;
    hardware_.sources["computation"] = fmt::format("probed on {} model shapes", shapes);
    hardware_.sources["memory"] = hardware_.gpu && grouped_bytes_ == 0
                                      ? "probed, but a communicator's share is assumed"
                                      : "probed";
    return hardware_;
  }

 private:
  struct Run {
    double step_ms = 0;
    std::int64_t library_bytes = 0;
    std::vector<TimedStep> ranks;  ///< Empty if it did not fit.
  };

  /// What cannot be measured here stays as in the nearest built-in profile.
  void start_profile() {
    if (place_.backend == BackendKind::cuda) {
      const Gpu& gpu = session_.host.gpus().front();
      const std::optional<Hardware> known = hardware_of_device(gpu.name);
      hardware_ = known.value_or(load_hardware("A40"));
      if (!known) hardware_.sources["inside_node"] = "assumed: PCIe 4.0 x16, without NVLink";
      hardware_.timings.clear();
      hardware_.device = gpu.name;
      hardware_.memory_bytes = gpu.memory_bytes;
      if (ranks_per_node(place_) > 1) hardware_.devices_per_node = ranks_per_node(place_);
    } else {
      hardware_ = {.device = cpu_name(),
                   .gpu = false,
                   .threads = place_.threads,
                   .devices_per_node = ranks_per_node(place_),
                   .memory_bytes = host_memory_bytes(),
                   .bf16_tflops = 1,
                   .fp32_tflops = 1,
                   .launch_us = 1,
                   .contention = 1};
      hardware_.inside_node.fill({.latency_us = 50, .gb_per_s = 2});
      hardware_.between_nodes.fill({.latency_us = 100, .gb_per_s = 1});
      hardware_.sources = {{"inside_node", "assumed: TCP on the loopback interface"},
                           {"between_nodes", "assumed: 80% of 10 Gbit/s"},
                           {"host", "assumed"}};
    }
    hardware_.name = hardware_.device + " (probed)";
    hardware_.timed_dtype = place_.dtype;
  }

  /// `layout` has the ranks and what else differs from one stream on one node.
  Run run(const Shape& shape, const Json& layout) {
    // A GPU takes a few tenths of a second to settle at its power limit.
    Json keys = keys_;
    keys.update({{"nodes", 1}, {"overlap", false}, {"warmup", 2}, {"duration", 0.4}});
    keys.update(layout);
    const int replicas = keys["ranks"].get<int>() / keys.value("tp", 1) / keys.value("pp", 1);
    keys.update({{"seq", shape.seq},
                 {"micro_batch", shape.micro_batch},
                 {"global_batch", shape.micro_batch * shape.microbatches * replicas}});
    RunTask task{.run = resolve_defaults(keys, session_.host.site(keys))};
    task.run.model = model_of(shape);
    task.job[protocol::kTimelineKey] = true;
    const Config& config = task.run.config;
    const std::filesystem::path logs = log_dir_ / std::to_string(++runs_);
    const GroupOutcome outcome = run_group(session_, task, logs);
    if (outcome.status == Status::oom) return {};
    if (outcome.status != Status::ok) {
      throw std::runtime_error(fmt::format("the probe's {} run ended as {}: {}; its logs are in {}",
                                           strategy_label(config), status_name(outcome.status),
                                           outcome.error, logs.string()));
    }
    const Json& figures = outcome.ranks.front().figures;
    Run result{median_step_ms(outcome, config.warmup),
               figures.at("device_bytes").get<std::int64_t>() -
                   figures.at("arena_bytes").get<std::int64_t>()};
    for (int rank = 0; rank < config.ranks; ++rank) {
      result.ranks.push_back(
          {build_step(config, task.run.model, rank),
           instruction_ms(outcome.ranks[rank].figures.at(protocol::kTimelineKey), result.step_ms)});
    }
    return result;
  }

  bool measure_shape(const Shape& shape, bool with_overlap) {
    Json layout = {{"ranks", 1}};
    if (!hardware_.gpu) {
      // Cores slow each other, so all work. Only ranks with no replicas pair matmuls and updates.
      const int ranks = ranks_per_node(place_);
      const int tp = shape.microbatches == 1
                         ? std::gcd(ranks, model_of(shape).layer(0).attention.kv_heads)
                         : 1;
      layout = {{"ranks", ranks}, {"tp", tp}};
    }
    const Run serial = run(shape, layout);
    if (serial.ranks.empty()) return false;
    add_timings(hardware_, serial.ranks.front());
    alone_bytes_ = std::max(alone_bytes_, serial.library_bytes);
    if (with_overlap && hardware_.gpu) measure_overlap(shape, serial.step_ms);
    return true;
  }

  void measure_overlap(const Shape& shape, double serial_ms) {
    const Run overlapped = run(shape, {{"ranks", 1}, {"overlap", true}});
    if (overlapped.ranks.empty()) return;
    const std::vector<Instruction>& step = overlapped.ranks.front().program.step;
    int beside = 0;
    for (std::size_t i = 0; i < step.size(); ++i)
      beside += step[i].stream != Stream::main && computation_at(step, i) ? 1 : 0;
    hardware_.overlap_gain_us =
        std::clamp((serial_ms - overlapped.step_ms) * 1e3 / beside, 0.0, hardware_.launch_us);
    alone_bytes_ = std::max(alone_bytes_, overlapped.library_bytes);
  }

  /// On all of a node's ranks at once, since they share its memory's bandwidth.
  void measure_host() {
    const int ranks = ranks_per_node(place_);
    hardware_.host_bytes = host_memory_bytes() / ranks;
    const Run offloaded = run(hardware_.gpu ? kGpuHostShape : kCpuHostShape,
                              {{"ranks", ranks}, {"offload", "optimizer"}});
    if (offloaded.ranks.empty()) return;
    fit_host(hardware_, offloaded.ranks.front());
    hardware_.sources["host"] = fmt::format("probed on {} threads a rank", place_.threads);
  }

  Fabric measure_fabric(int ranks, int nodes) {
    const auto run_wires = [&](const Shape& shape, const Json& layout) {
      Run result = run(shape, layout);
      if (result.ranks.empty()) throw std::runtime_error("too little memory is free to probe");
      return result;
    };
    const Shape& shape = hardware_.gpu ? kGpuWireShape : kCpuWireShape;
    const Run whole = run_wires(shape, {{"ranks", ranks}, {"nodes", nodes}});
    const Run sharded =
        run_wires(shape, {{"ranks", ranks}, {"nodes", nodes}, {"strategy", "zero3"}});
    const Run staged = run_wires(hardware_.gpu ? kGpuMessageShape : kCpuMessageShape,
                                 {{"ranks", 2}, {"nodes", std::min(nodes, 2)}, {"pp", 2}});
    Shape with_experts = hardware_.gpu ? kGpuExpertShape : kCpuExpertShape;
    with_experts.experts = ranks;
    const Run routed = run_wires(
        with_experts, {{"ranks", ranks}, {"nodes", nodes}, {"ep", ranks}, {"routing", "balanced"}});
    grouped_bytes_ = std::max(grouped_bytes_, sharded.library_bytes);
    const Wire all_reduce = fit_wire(whole.ranks, Exchange::all_reduce, 0);
    return {all_reduce, fit_wire(sharded.ranks, Exchange::all_gather, 0),
            fit_wire(sharded.ranks, Exchange::reduce_scatter, 0),
            fit_wire(staged.ranks, Exchange::message, all_reduce.latency_us / 2),
            fit_wire(routed.ranks, Exchange::all_to_all, 0)};
  }

  /// A fabric is measured with one rank on each node. Here all of a node's ranks gather over the
  /// network at once, each in a group of its own, and their rates tell how many adapters they
  /// share.
  int measure_adapters() {
    const int on_node = ranks_per_node(place_);
    if (on_node == 1) return 0;
    Shape shape = hardware_.gpu ? kGpuWireShape : kCpuWireShape;
    shape.width *= on_node;
    const Run all = run(
        shape,
        {{"ranks", place_.ranks}, {"nodes", place_.nodes}, {"tp", on_node}, {"strategy", "zero3"}});
    if (all.ranks.empty()) throw std::runtime_error("too little memory is free to probe");
    const Wire alone = hardware_.between_nodes.at(static_cast<std::size_t>(Exchange::all_gather));
    return shared_adapters(alone, fit_wire(all.ranks, Exchange::all_gather, 0), on_node);
  }

  Session& session_;
  Json keys_;
  std::filesystem::path log_dir_;
  Config place_;
  Hardware hardware_;
  int runs_ = 0;
  // The most that a rank took beside its arena, without and with a group.
  std::int64_t alone_bytes_ = 0;
  std::int64_t grouped_bytes_ = 0;
};

}  // namespace

Json probe_keys(const Json& given) {
  Json keys = Json::object();
  for (const auto& item : given.items()) {
    if (std::ranges::count(kProbeKeys, item.key()) == 0) {
      throw InputError(fmt::format("probe chooses its own work, so it takes no {}; its keys are {}",
                                   item.key(), joined({kProbeKeys.begin(), kProbeKeys.end()})));
    }
    if (!item.value().is_null()) keys[item.key()] = item.value();
  }
  return keys;
}

Hardware probe_hardware(Session& session, Json keys, const std::filesystem::path& log_dir,
                        double seconds) {
  return Probe(session, std::move(keys), log_dir).measure(seconds);
}

}  // namespace parorch
