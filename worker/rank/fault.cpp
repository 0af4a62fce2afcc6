#include "worker/rank/fault.hpp"

#include <sys/mman.h>
#include <sys/prctl.h>
#include <unistd.h>

#include <csignal>

namespace parorch {
namespace {

/// The index of the forward pass's middle norm. What that reads is the residual stream, from which
/// a NaN reaches the loss; every stage has one, and the rest of its step still to come.
std::size_t middle_norm(const std::vector<Instruction>& step) {
  std::vector<std::size_t> norms;
  for (std::size_t i = 0; i < step.size(); ++i) {
    const bool forward = step[i].label.phase == Phase::forward;
    if (forward && std::holds_alternative<op::Norm>(step[i].op)) norms.push_back(i);
  }
  return norms.at(norms.size() / 2);
}

void write_to_protected_page() {
  prctl(PR_SET_DUMPABLE, 0);      // A core file of the whole arena would help nobody.
  std::signal(SIGSEGV, SIG_DFL);  // Nor would a sanitizer's report.
  void* page = mmap(nullptr, 1, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  *static_cast<volatile char*>(page) = 1;
}

void strike(Backend& backend, FaultKind kind, const Instruction& next) {
  switch (kind) {
    case FaultKind::oom:
      backend.exhaust_memory();
      break;
    case FaultKind::segv:
      write_to_protected_page();
      break;
    case FaultKind::kill:
      std::raise(SIGKILL);
      break;
    case FaultKind::hang:
      while (true) pause();
    case FaultKind::comm:
      backend.break_connections();
      break;
    case FaultKind::nan:
      const Tensor x = std::get<op::Norm>(next.op).x;
      backend.write(x, std::vector<std::uint8_t>(x.bytes(), 0xff).data());  // NaN in either type.
      return;
  }
  throw std::logic_error("the fault that was asked for did not happen");
}

}  // namespace

StepResult run_faulty_step(Rank& rank, const StepInput& input) {
  Backend& backend = *rank.backend;
  const Program& program = rank.program;
  const Fault fault = rank.config.fault.value();
  const auto start = std::chrono::steady_clock::now();
  if (program.tokens) backend.write(program.tokens, input.tokens.data());
  backend.write(program.schedule, &input.schedule);

  const std::span step(program.step);
  const std::size_t middle =
      fault.kind == FaultKind::nan ? middle_norm(program.step) : step.size() / 2;
  backend.run(step.first(middle));
  if (fault.rank == rank.seat.rank) strike(backend, fault.kind, step[middle]);
  backend.run(step.subspan(middle));

  std::array<float, 2> totals{};
  backend.read(program.totals, totals.data());
  const std::chrono::duration<double, std::milli> took = std::chrono::steady_clock::now() - start;
  return {totals[0], totals[1], took.count()};
}

}  // namespace parorch
