#include "worker/cpu/streams.hpp"

#include <doctest/doctest.h>

#include <semaphore>

namespace parorch::test {
namespace {

Instruction computation(Stream stream, std::vector<int> after = {}) {
  return {op::Zero{}, stream, {}, std::move(after)};
}

Instruction collective(Stream stream, std::vector<int> after = {}) {
  return {op::AllReduce{}, stream, {}, std::move(after)};
}

/// Runs a step in which instruction `slow` ends only after `until` has, and gives the order of
/// ends.
std::vector<int> order_of(const std::vector<Instruction>& step, int slow, int until) {
  std::binary_semaphore released(0);
  std::mutex mutex;
  std::vector<int> order;
  cpu::Streams(step, [&](int index) {
    if (index == slow) CHECK(released.try_acquire_for(std::chrono::seconds(30)));
    const std::lock_guard lock(mutex);
    order.push_back(index);
    if (index == until) released.release();
  }).run_step();
  return order;
}

TEST_CASE("computation goes on beside a collective, past an update that waits for it") {
  const std::vector step = {computation(Stream::main), collective(Stream::data),
                            computation(Stream::update, {1}), computation(Stream::main),
                            computation(Stream::main, {2})};
  CHECK(order_of(step, 1, 3) == std::vector{0, 3, 1, 2, 4});
}

TEST_CASE("work that was put off is done before the main stream blocks in a collective") {
  const std::vector step = {collective(Stream::data), computation(Stream::update, {0}),
                            computation(Stream::main), collective(Stream::main)};
  CHECK(order_of(step, 0, 2) == std::vector{2, 0, 1, 3});
}

TEST_CASE("a failure on a communication thread reaches the caller") {
  const std::vector step = {collective(Stream::pipeline), computation(Stream::main, {0})};
  cpu::Streams streams(step, [](int /*index*/) { throw std::runtime_error("lost"); });
  CHECK_THROWS_WITH(streams.run_step(), "lost");
}

}  // namespace
}  // namespace parorch::test
