#include "common/program/memory_plan.hpp"

#include <algorithm>
#include <deque>
#include <map>
#include <numeric>
#include <set>
#include <utility>

#include "common/program/order.hpp"

namespace parorch {
namespace {

/// For each instruction, the last one that may still run beside it.
std::vector<int> last_concurrent(const std::vector<Instruction>& step) {
  const auto count = static_cast<int>(step.size());
  std::vector<int> last(step.size(), count - 1);
  std::array<std::deque<int>, kStreams> unjoined;
  Order order;
  for (int i = 0; i < count; ++i) {
    order.append(step[i]);
    if (step[i].stream != Stream::main) {
      unjoined[index_of(step[i].stream)].push_back(i);
      continue;
    }
    last[i] = i;
    for (std::deque<int>& queue : unjoined) {
      for (; !queue.empty() && order.precedes(queue.front(), Stream::main); queue.pop_front()) {
        last[queue.front()] = i - 1;
      }
    }
  }
  return last;
}

/// Best fit, in a space that grows at its end.
class Heap {
 public:
  std::int64_t take(std::int64_t bytes) {
    const auto fit = by_size_.lower_bound({bytes, 0});
    if (fit == by_size_.end()) {
      size_ = std::max(size_, top_ + bytes);
      return std::exchange(top_, top_ + bytes);
    }
    const auto [gap_bytes, offset] = *fit;
    remove_gap(by_offset_.find(offset));
    if (gap_bytes > bytes) add_gap(offset + bytes, gap_bytes - bytes);
    return offset;
  }

  void give_back(std::int64_t offset, std::int64_t bytes) {
    std::int64_t end = offset + bytes;
    if (const auto next = by_offset_.find(end); next != by_offset_.end()) {
      end += next->second;
      remove_gap(next);
    }
    if (auto gap = by_offset_.lower_bound(offset); gap != by_offset_.begin()) {
      if (--gap; gap->first + gap->second == offset) {
        offset = gap->first;
        remove_gap(gap);
      }
    }
    if (end == top_) {
      top_ = offset;
    } else {
      add_gap(offset, end - offset);
    }
  }

  [[nodiscard]] std::int64_t size() const { return size_; }

 private:
  using Gaps = std::map<std::int64_t, std::int64_t>;

  void add_gap(std::int64_t offset, std::int64_t bytes) {
    by_offset_.emplace(offset, bytes);
    by_size_.emplace(bytes, offset);
  }
  void remove_gap(Gaps::iterator gap) {
    by_size_.erase({gap->second, gap->first});
    by_offset_.erase(gap);
  }

  Gaps by_offset_;
  std::set<std::pair<std::int64_t, std::int64_t>> by_size_;
  std::int64_t top_ = 0;
  std::int64_t size_ = 0;
};

struct LifeEvent {
  int instruction;
  bool ends;
  int buffer;
  auto operator<=>(const LifeEvent&) const = default;
};

/// The start and end of every temporary that the step uses, in order.
std::vector<LifeEvent> life_events(const Program& program) {
  const std::vector<int> last = last_concurrent(program.step);
  std::vector<int> ends(program.buffers.size(), -1);
  std::vector<LifeEvent> events;
  for (int i = 0; i < static_cast<int>(program.step.size()); ++i) {
    // Paired instructions may be one kernel, so their buffers live through both.
    const int start = i > 0 && program.step[i - 1].paired ? i - 1 : i;
    const int end = last[program.step[i].paired ? i + 1 : i];
    for_each_operand(program.step[i].op, [&](const Tensor& tensor, bool /*written*/) {
      if (program.buffers[tensor.buffer].persistent) return;
      if (ends[tensor.buffer] < 0) events.push_back({start, false, tensor.buffer});
      ends[tensor.buffer] = std::max(ends[tensor.buffer], end);
    });
  }
  for (int buffer = 0; buffer < static_cast<int>(ends.size()); ++buffer) {
    if (ends[buffer] >= 0) events.push_back({ends[buffer], true, buffer});
  }
  std::ranges::sort(events);
  return events;
}

std::int64_t aligned_bytes(const Buffer& buffer) {
  return round_up(std::max<std::int64_t>(buffer.bytes, 1), kBufferAlignment);
}

void place_on_host(const Program& program, MemoryPlan& plan) {
  for (const MemorySpace space : {MemorySpace::pinned, MemorySpace::host}) {
    plan.pinned_bytes = plan.host_bytes;
    for (std::size_t i = 0; i < program.buffers.size(); ++i) {
      if (program.buffers[i].space != space) continue;
      plan.offsets[i] = plan.arena_bytes + plan.host_bytes;
      plan.host_bytes += aligned_bytes(program.buffers[i]);
    }
  }
}

}  // namespace

MemoryPlan plan_memory(const Program& program) {
  MemoryPlan plan;
  plan.offsets.resize(program.buffers.size());
  std::array<std::int64_t, kMemoryKinds> live{};
  for (std::size_t i = 0; i < program.buffers.size(); ++i) {
    const Buffer& buffer = program.buffers[i];
    if (!buffer.persistent || buffer.space != MemorySpace::device) continue;
    plan.offsets[i] = plan.persistent_bytes;
    plan.persistent_bytes += aligned_bytes(buffer);
    live[static_cast<std::size_t>(buffer.kind)] += aligned_bytes(buffer);
  }

  Heap heap;
  std::int64_t fullest_bytes = plan.persistent_bytes;
  plan.kind_bytes = live;
  for (const LifeEvent& event : life_events(program)) {
    const Buffer& buffer = program.buffers[event.buffer];
    const std::int64_t bytes = aligned_bytes(buffer);
    std::int64_t& offset = plan.offsets[event.buffer];
    live[static_cast<std::size_t>(buffer.kind)] += event.ends ? -bytes : bytes;
    if (event.ends) {
      heap.give_back(offset - plan.persistent_bytes, bytes);
      continue;
    }
    offset = plan.persistent_bytes + heap.take(bytes);
    if (const auto total = std::reduce(live.begin(), live.end()); total > fullest_bytes) {
      fullest_bytes = total;
      plan.kind_bytes = live;
    }
  }
  plan.arena_bytes = plan.persistent_bytes + heap.size();
  plan.kind_bytes[static_cast<std::size_t>(MemoryKind::buffers)] +=
      plan.arena_bytes - fullest_bytes;
  place_on_host(program, plan);
  return plan;
}

}  // namespace parorch
