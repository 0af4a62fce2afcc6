// The CPU worker with a bug put in, for showing that `parorch verify` finds it. BUG names the bug.
#include <unistd.h>

#include <algorithm>
#include <cstdlib>
#include <nlohmann/json.hpp>

#include "worker/cpu/backend.hpp"

#include "worker/rank/worker.hpp"

namespace parorch::test {
namespace {

/// The first one of layer 2's backward pass.
void drop_reduction(Program& program, Group group) {
  const auto found = std::ranges::find_if(program.step, [&](const Instruction& instruction) {
    return std::holds_alternative<op::AllReduce>(instruction.op) &&
           group_of(instruction.op) == group && instruction.label.phase == Phase::backward &&
           instruction.label.layer == 2;
  });
  if (found != program.step.end()) found->op = op::Join{};
}

void add_bug(Program& program, const std::string& bug) {
  if (bug == "data reduction") drop_reduction(program, Group::data);
  if (bug == "tensor reduction") drop_reduction(program, Group::tensor);
  for (Instruction& instruction : program.step) {
    // Too slight for any tolerance to notice.
    auto* update = std::get_if<op::AdamW>(&instruction.op);
    if (bug == "drift" && update != nullptr && program.rank == 1) update->weight_decay *= 1.5F;
  }
}

class FaultyBackend final : public Backend {
 public:
  FaultyBackend(std::unique_ptr<Backend> real, const char* bug)
      : bug_(bug != nullptr ? bug : ""), real_(std::move(real)) {}

  void connect(const Program& program, Rendezvous& store) override {
    while (bug_ == "dead fabric" && !program.members(Group::data).empty()) pause();
    real_->connect(program, store);
  }

  void allocate(const Program& program, const MemoryPlan& plan) override {
    program_ = program;
    add_bug(program_, bug_);
    real_->allocate(program_, plan);
  }

  MemoryPool memory() override { return real_->memory(); }
  [[nodiscard]] Position position() const override { return real_->position(); }
  void write(const Tensor& tensor, const void* host) override { real_->write(tensor, host); }
  void read(const Tensor& tensor, void* host) override { real_->read(tensor, host); }
  void run(std::span<const Instruction> instructions) override { real_->run(instructions); }
  void launch(const StepInput& input) override { real_->launch(input); }
  StepResult collect() override { return real_->collect(); }
  std::vector<Span> time_step(const StepInput& input) override { return real_->time_step(input); }
  void exhaust_memory() override { real_->exhaust_memory(); }
  void break_connections() override { real_->break_connections(); }
  void report(Json& figures) override { real_->report(figures); }

 private:
  std::string bug_;
  Program program_;
  std::unique_ptr<Backend> real_;
};

}  // namespace
}  // namespace parorch::test

int main(int argc, char** argv) {
  using namespace parorch;
  const BackendFactory real = cpu::backend_factory();
  const auto create = [&](const BackendOptions& options) -> std::unique_ptr<Backend> {
    return std::make_unique<test::FaultyBackend>(real.create(options), std::getenv("BUG"));
  };
  return worker_main(argc, argv, {real.describe, create});
}
