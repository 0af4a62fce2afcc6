// Checks streams and the memory plan together, by brute force on the arena's addresses.
#include <doctest/doctest.h>

#include <algorithm>

#include "common/model/load.hpp"
#include "common/program/memory_plan.hpp"
#include "common/train/step_kinds.hpp"
#include "tests/program/layouts.hpp"

namespace parorch::test {
namespace {

struct Touch {
  int instruction;
  int buffer;
  Range bytes;
  bool written;
};

std::vector<Touch> touches_of(const Program& program, const MemoryPlan& plan) {
  std::vector<Touch> touches;
  for (int i = 0; i < std::ssize(program.step); ++i) {
    // The second of a pair may run as early as the first.
    const int when = i > 0 && program.step[i - 1].paired ? i - 1 : i;
    for_each_operand(program.step[i].op, [&](const Tensor& tensor, bool written) {
      const std::int64_t begin = plan.offset_of(tensor);
      touches.push_back({when, tensor.buffer, {begin, begin + tensor.bytes()}, written});
    });
  }
  return touches;
}

/// ordered[j][i]: i is sure to end before j starts, by Instruction's own rules.
std::vector<std::vector<char>> ordering_of(const std::vector<Instruction>& step) {
  std::vector<std::vector<char>> ordered(step.size(), std::vector<char>(step.size()));
  std::array<int, kStreams> latest{};
  latest.fill(-1);
  for (int j = 0; j < std::ssize(step); ++j) {
    std::vector<int> waits = step[j].after;
    waits.insert(waits.end(), {latest[0], latest[index_of(step[j].stream)]});
    std::erase(waits, -1);
    for (const int i : waits) {
      std::ranges::transform(ordered[j], ordered[i], ordered[j].begin(), std::bit_or());
      ordered[j][i] = 1;
    }
    latest[index_of(step[j].stream)] = j;
  }
  return ordered;
}

/// The first race, or the first temporary that is overwritten while still needed.
std::string find_hazard(const Program& program, const MemoryPlan& plan) {
  const std::vector<Touch> touches = touches_of(program, plan);
  const auto ordered = ordering_of(program.step);
  std::vector<int> last_use(program.buffers.size());
  for (const Touch& touch : touches) last_use[touch.buffer] = touch.instruction;
  for (auto late = touches.begin(); late != touches.end(); ++late) {
    if (late->bytes.end > plan.arena_bytes + plan.host_bytes) return "outside the arena";
    for (auto early = touches.begin(); early != late; ++early) {
      if (early->bytes.end <= late->bytes.begin || late->bytes.end <= early->bytes.begin) continue;
      const bool clobbers =
          early->buffer != late->buffer && last_use[early->buffer] >= late->instruction;
      const bool races = (early->written || late->written) &&
                         early->instruction != late->instruction &&
                         ordered[late->instruction][early->instruction] == 0;
      if (clobbers || races) {
        return describe(program.step[early->instruction]) + " and " +
               describe(program.step[late->instruction]);
      }
    }
  }
  const std::vector<char>& before_end = ordered.back();
  const bool joined = program.step.back().stream == Stream::main &&
                      std::ranges::count(before_end, 1) + 1 == std::ssize(before_end);
  return joined ? "" : "a stream is left running";
}

/// The step as it runs in a step of those kinds.
Program on_step_kinds(Program program, StepKinds step_kinds) {
  for (Instruction& instruction : program.step) {
    if (!instruction.runs_on(step_kinds)) instruction = {op::Join{}, instruction.stream};
  }
  return program;
}

TEST_CASE("no two instructions race for memory, and no live buffer is reused") {
  std::mt19937 random(2);
  for (int i = 0; i < 150; ++i) {
    const Layout layout = random_layout(random);
    const auto rank = static_cast<int>(random() % layout.config.ranks);
    const Program program = build_step(layout.config, layout.model, rank);
    INFO(layout.name(), " rank ", rank);
    const MemoryPlan plan = plan_memory(program);
    for (int step = 0; step < (steps_are_alike(program) ? 1 : 4); ++step)
      REQUIRE(find_hazard(on_step_kinds(program, step_kinds_of(layout.config, step)), plan) == "");
  }
}

TEST_CASE("large-job layouts of up to 64 ranks have no race") {
  for (const Layout& layout : large_job_layouts()) {
    const Program program = build_step(layout.config, layout.model, layout.config.ranks * 2 / 3);
    INFO(layout.name());
    REQUIRE(find_hazard(program, plan_memory(program)) == "");
  }
}

template <class Kind>
std::int64_t count_paired(const std::vector<Instruction>& step) {
  std::int64_t count = 0;
  for (std::size_t i = 1; i < step.size(); ++i)
    count += step[i - 1].paired && std::holds_alternative<Kind>(step[i].op) ? 1 : 0;
  return count;
}

TEST_CASE("in fp8 there is no race, and SwiGLU and its gradient are paired with their casts") {
  for (const Strategy strategy : {Strategy::zero0, Strategy::zero3}) {
    Layout layout = large_layout(strategy, 2);
    layout.model = load_model("llama3.2-1b");
    layout.model.layers = 2;
    layout.config.fp8 = true;
    layout.config.clip = 1;
    layout.config.micro_batch = 2;
    const Program program = build_step(layout.config, layout.model, 0);
    CHECK(find_hazard(program, plan_memory(program)) == "");
    CHECK(count_paired<op::Quantize>(program.step) == 2 * 2 * layout.config.microbatches());
  }
}

TEST_CASE("with one microbatch, fp8 holds no weight's cast from forward to backward") {
  const auto bytes = [](bool fp8) {
    Layout layout = large_layout(Strategy::zero0, 1);
    layout.model = load_model("llama3.2-1b");
    layout.config.fp8 = fp8;
    layout.config.micro_batch = layout.config.batch;
    const Program program = build_step(layout.config, layout.model, 0);
    const MemoryPlan plan = plan_memory(program);
    CHECK(find_hazard(program, plan) == "");
    return plan.arena_bytes;
  };
  CHECK(bytes(true) < bytes(false));
}

TEST_CASE("a deferred update covers each weight once, before any use, and never beside its own") {
  Layout layout = large_layout(Strategy::zero0, 1);
  layout.model = load_model("llama3.2-1b");
  layout.config.clip = 1;
  const Program program = build_step(layout.config, layout.model, 0);
  std::map<int, std::int64_t> updated;  // By buffer; a bucket is updated from its start.
  for (const Instruction& instruction : program.step) {
    if (const auto* update = std::get_if<op::AdamW>(&instruction.op)) {
      REQUIRE(update->weight.offset == updated[update->weight.buffer]);
      updated[update->weight.buffer] += update->weight.count;
      continue;
    }
    for_each_operand(instruction.op, [&](const Tensor& tensor, bool /*written*/) {
      const Buffer& buffer = program.buffers[tensor.buffer];
      if (buffer.kind == MemoryKind::weights) REQUIRE(2 * updated[tensor.buffer] == buffer.bytes);
    });
  }
  CHECK(count_paired<op::AdamW>(program.step) >= layout.model.layers);
}

TEST_CASE("the search for races sees a wait that is left out") {
  const Layout layout = small_layout(Strategy::zero3, 2, 1, 1, 1);
  Program program = build_step(layout.config, layout.model, 0);
  const MemoryPlan plan = plan_memory(program);
  std::ranges::find_if(program.step, [](const auto& i) { return !i.after.empty(); })->after = {};
  CHECK(find_hazard(program, plan) ==
        "all-gather (data), forward, microbatch 0 and embed, "
        "forward, microbatch 0");
}

TEST_CASE("without overlap there is one stream") {
  Layout layout = small_layout(Strategy::zero3, 2, 2, 2, 3);
  layout.config.overlap = false;
  const auto step = build_step(layout.config, layout.model, 0).step;
  CHECK(std::ranges::all_of(step, [](const auto& i) { return i.stream == Stream::main; }));
}

/// Whether the main stream computes something that the instruction at `index` does not hold up.
bool has_cover(const std::vector<Instruction>& step, const std::vector<std::vector<char>>& ordered,
               int index) {
  for (int j = index + 1; j < std::ssize(step); ++j) {
    const bool computes = !group_of(step[j].op) && !std::holds_alternative<op::Join>(step[j].op) &&
                          !std::holds_alternative<op::Zero>(step[j].op);
    if (computes && step[j].stream == Stream::main && ordered[j][index] == 0) return true;
  }
  return false;
}

TEST_CASE("each data-parallel collective but the first and last has computation to hide behind") {
  for (const Strategy strategy :
       {Strategy::zero0, Strategy::zero1, Strategy::zero2, Strategy::zero3}) {
    for (const int microbatches : {1, 2}) {
      Layout layout = large_layout(strategy, 4);
      layout.config.micro_batch /= microbatches;
      const auto step = build_step(layout.config, layout.model, 1).step;
      const auto ordered = ordering_of(step);
      std::vector<int> collectives;
      for (int i = 0; i < std::ssize(step); ++i) {
        if (step[i].stream == Stream::data) collectives.push_back(i);
      }
      REQUIRE(collectives.size() >= 25);
      for (std::size_t c = 1; c + 1 < collectives.size(); ++c) {
        INFO(layout.name(), ": ", describe(step[collectives[c]]));
        CHECK(has_cover(step, ordered, collectives[c]));
      }
    }
  }
}

TEST_CASE("without clipping, the device waits for the host only when a step ends") {
  for (const Offload offload : {Offload::optimizer, Offload::zenflow}) {
    for (const bool late : {false, true}) {
      Layout layout = small_layout(Strategy::zero2, 2, 1, 1, 1);
      layout.model.layers = 4;
      layout.config.offload = offload;
      layout.config.overlap_step = late;
      layout.config.select_interval = 8;
      layout.config.full_warm_up_rounds = 1;
      const auto step =
          on_step_kinds(build_step(layout.config, layout.model, 0), kClosesWindow).step;
      const auto ordered = ordering_of(step);
      const auto first = std::ranges::find_if(step, [](const Instruction& i) {
        return i.stream == Stream::host && is_offloaded(i.op);
      });
      REQUIRE(first != step.end());
      for (int i = 0; i < std::ssize(step); ++i) {
        if (step[i].stream >= Stream::download || std::holds_alternative<op::Join>(step[i].op))
          continue;
        INFO(describe(step[i]));
        CHECK(ordered[i][first - step.begin()] == 0);
      }
    }
  }
}

}  // namespace
}  // namespace parorch::test
