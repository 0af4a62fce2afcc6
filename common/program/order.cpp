#include "common/program/order.hpp"

#include <algorithm>

namespace parorch {

Order::Order() {
  for (Clock& clock : current_) clock.fill(-1);
}

void Order::append(const Instruction& instruction) {
  const std::size_t stream = index_of(instruction.stream);
  Clock& clock = current_[stream];
  const auto learn = [&](const Clock& other) {
    for (std::size_t s = 0; s < kStreams; ++s) clock[s] = std::max(clock[s], other[s]);
  };
  learn(current_[index_of(Stream::main)]);
  // Some steps leave the instruction's waits out, so nothing may rely on them.
  if (instruction.when == 0) {
    for (const int earlier : instruction.after) learn(clocks_[earlier]);
  }
  clock[stream] = static_cast<int>(clocks_.size());
  streams_.push_back(instruction.stream);
  clocks_.push_back(clock);
}

bool Order::precedes(int earlier, Stream stream) const {
  const std::size_t space = index_of(streams_[earlier]);
  return earlier <=
         std::max(current_[index_of(stream)][space], current_[index_of(Stream::main)][space]);
}

int Order::latest(Stream stream) const { return current_[index_of(stream)][index_of(stream)]; }

std::vector<bool> launched_first(std::span<const Instruction> step,
                                 std::span<const std::vector<int>> waits) {
  std::vector<bool> first(step.size());
  Order order;
  int ahead = -1;  // Of the previous instruction, on its stream.
  for (int i = 0; i < std::ssize(step); ++i) {
    const Instruction& next = step[i];
    const int ahead_of_next = order.latest(next.stream);
    order.append(next);
    const auto has_ended = [&](int earlier) {
      return earlier < 0 || order.precedes(earlier, next.stream);
    };
    const bool computes =
        !group_of(next.op) && !is_offloaded(next.op) && !std::holds_alternative<op::Join>(next.op);
    if (i > 0 && computes && group_of(step[i - 1].op) && step[i - 1].when == 0)
      first[i - 1] =
          !has_ended(i - 1) && has_ended(ahead) && std::ranges::all_of(waits[i - 1], has_ended);
    ahead = ahead_of_next;
  }
  return first;
}

}  // namespace parorch
