#include "worker/cpu/streams.hpp"

#include <algorithm>

namespace parorch::cpu {
namespace {

constexpr std::array kCommunicating = {Stream::data, Stream::pipeline, Stream::tensor,
                                       Stream::context, Stream::replica};
constexpr std::array kThreaded = {Stream::data,    Stream::pipeline, Stream::tensor,
                                  Stream::context, Stream::replica,  Stream::download,
                                  Stream::host,    Stream::upload};

}  // namespace

Streams::Streams(const std::vector<Instruction>& step, std::function<void(int)> perform)
    : step_(step), perform_(std::move(perform)) {
  for (const Stream stream : kThreaded) {
    if (std::ranges::count(step_, stream, &Instruction::stream) == 0) continue;
    threads_.emplace_back([this, stream](const std::stop_token& stop) { serve(stop, stream); });
  }
}

void Streams::run_step(StepKinds step_kinds) {
  Lock lock(mutex_);
  step_kinds_ = step_kinds;
  done_.assign(step_.size(), false);
  for (int index = 0; index < std::ssize(step_); ++index) {
    const Instruction& instruction = step_[index];
    queue(instruction.stream).push_back(index);
    if (instruction.stream != Stream::main) {
      wake_.at(index_of(instruction.stream)).notify_one();
      continue;
    }
    // Blocked in a collective, this thread could not do work that a peer is waiting for.
    const bool blocks = group_of(instruction.op) && instruction.runs_on(step_kinds);
    compute_until(lock, [&] {
      return ready(index) &&
             (!blocks || (queue(Stream::gradient).empty() && queue(Stream::update).empty()));
    });
    advance(Stream::main, lock);
  }
  compute_until(lock, [&] { return std::ranges::all_of(queues_, &std::deque<int>::empty); });
}

int Streams::waiting_in() const {
  const Lock lock(mutex_);
  int oldest = -1;
  for (const Stream stream : kCommunicating) {
    const std::deque<int>& issued = queues_.at(index_of(stream));
    if (!idle_ || issued.empty()) continue;
    if (oldest < 0 || issued.front() < oldest) oldest = issued.front();
  }
  return oldest;
}

bool Streams::ready(int index) const {
  return !step_[index].runs_on(step_kinds_) ||
         std::ranges::all_of(step_[index].after, [&](int earlier) { return done_[earlier]; });
}

/// Does the stream's oldest instruction if it is ready, and says whether it was.
bool Streams::advance(Stream stream, Lock& lock) {
  std::deque<int>& issued = queue(stream);
  if (issued.empty() || !ready(issued.front())) return false;
  const int index = issued.front();
  if (step_[index].runs_on(step_kinds_)) {
    lock.unlock();
    perform_(index);
    lock.lock();
  }
  issued.pop_front();
  done_[index] = true;
  for (const Stream other : kThreaded) {
    if (!queue(other).empty() && ready(queue(other).front()))
      wake_.at(index_of(other)).notify_one();
  }
  wake_.at(index_of(Stream::main)).notify_one();
  return true;
}

void Streams::compute_until(Lock& lock, const std::function<bool()>& condition) {
  while (!failure_) {
    if (advance(Stream::gradient, lock) || advance(Stream::update, lock)) continue;
    if (condition()) return;
    idle_ = true;
    wake_.at(index_of(Stream::main)).wait(lock);
    idle_ = false;
  }
  std::rethrow_exception(failure_);
}

void Streams::serve(const std::stop_token& stop, Stream stream) {
  try {
    Lock lock(mutex_);
    const auto has_work = [&] { return !queue(stream).empty() && ready(queue(stream).front()); };
    while (wake_.at(index_of(stream)).wait(lock, stop, has_work)) advance(stream, lock);
  } catch (...) {
    const Lock lock(mutex_);
    if (!failure_) failure_ = std::current_exception();
    wake_.at(index_of(Stream::main)).notify_one();
  }
}

}  // namespace parorch::cpu
