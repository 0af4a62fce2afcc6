#include "common/program/builder.hpp"

#include <algorithm>

namespace parorch {
namespace {

Range byte_range(const Tensor& tensor) {
  return {tensor.offset_bytes(), tensor.offset_bytes() + tensor.bytes()};
}

}  // namespace

Tensor Builder::persistent(MemoryKind kind, DType type, std::int64_t count) {
  return add_buffer({count * size_of(type), kind, true}, type);
}

Tensor Builder::temporary(DType type, std::int64_t count, MemoryKind kind) {
  return add_buffer({count * size_of(type), kind, false}, type);
}

Tensor Builder::on_host(MemorySpace space, DType type, std::int64_t count) {
  return add_buffer({count * size_of(type), MemoryKind::optimizer_states, true, space}, type);
}

Tensor Builder::add_buffer(const Buffer& buffer, DType type) {
  program_.buffers.push_back(buffer);
  in_flight_.emplace_back();
  return {static_cast<int>(program_.buffers.size()) - 1, type, 0, buffer.bytes / size_of(type)};
}

int Builder::emit(const Op& operation, Stream stream, StepKinds when) {
  if (!overlap_) stream = Stream::main;
  const auto index = static_cast<int>(program_.step.size());
  append({operation, stream, label, conflicts(operation, stream), false, when});
  if (stream != Stream::main) {
    for_each_operand(operation, [&](const Tensor& tensor, bool written) {
      in_flight_[tensor.buffer].push_back({index, byte_range(tensor), written});
    });
  }
  return index;
}

void Builder::emit_pair(const Op& matmul, const Op& then, Stream stream) {
  if (!overlap_) stream = Stream::main;
  if (std::vector<int> after = conflicts(then, stream); !after.empty()) {
    append({op::Join{}, stream, label, std::move(after)});
  }
  const int first = emit(matmul, stream);
  program_.step[first].paired = true;
  emit(then, stream);
}

std::vector<int> Builder::conflicts(const Op& operation, Stream stream) {
  std::array<int, kStreams> latest_conflict{};
  latest_conflict.fill(-1);
  for_each_operand(operation, [&](const Tensor& tensor, bool written) {
    std::vector<Access>& accesses = in_flight_[tensor.buffer];
    std::erase_if(accesses, [&](const Access& old) {
      return order_.precedes(old.instruction, Stream::main);
    });
    for (const Access& other : accesses) {
      if (!(written || other.written) || other.bytes.within(byte_range(tensor)).size() == 0 ||
          order_.precedes(other.instruction, stream)) {
        continue;
      }
      int& slot = latest_conflict[index_of(program_.step[other.instruction].stream)];
      slot = std::max(slot, other.instruction);
    }
  });
  std::vector<int> after;
  std::ranges::copy_if(latest_conflict, std::back_inserter(after), [](int i) { return i >= 0; });
  return after;
}

void Builder::join(int instruction) {
  if (instruction < 0 || order_.precedes(instruction, Stream::main)) return;
  append({op::Join{}, Stream::main, label, {instruction}});
}

void Builder::join_all() {
  for (int stream = 0; stream < kStreams; ++stream) join(latest(static_cast<Stream>(stream)));
}

void Builder::append(Instruction instruction) {
  order_.append(instruction);
  program_.step.push_back(std::move(instruction));
}

}  // namespace parorch
