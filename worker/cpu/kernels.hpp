// Every computing operation in fp32 on the host. These train on the CPU back end, and are what the
// GPU's kernels are tested against. They take nothing from the heap.
#pragma once

#include <functional>

#include "common/program/ops.hpp"

namespace parorch::cpu {

/// Where a tensor's first element is. It is never asked about an absent tensor.
using Address = std::function<void*(const Tensor&)>;

/// Throws std::invalid_argument for a communication, offloaded work or a 16-bit operand. The
/// result's bits depend on the processor and on `threads`, never on how the threads happen to run.
void execute(const Op& operation, const Address& address, int threads = 1);

}  // namespace parorch::cpu
