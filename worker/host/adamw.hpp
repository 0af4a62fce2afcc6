// The host's AdamW, compiled for each width of vector unit. With bf16 weights and gradients it
// moves 26 bytes a parameter, and memory is its only limit.
#pragma once

#include <cstdint>
#include <string_view>
#include <vector>

#include "common/program/ops.hpp"

namespace parorch {

/// Masters in either form: fp32, or bf16 if there is a remainder.
struct Masters {
  void* weight = nullptr;
  std::int16_t* remainder = nullptr;

  [[nodiscard]] float get(std::int64_t i) const {
    if (remainder == nullptr) return static_cast<const float*>(weight)[i];
    return join_float({static_cast<const std::uint16_t*>(weight)[i], remainder[i]});
  }
  void set(std::int64_t i, float value) const {
    if (remainder == nullptr) {
      static_cast<float*>(weight)[i] = value;
      return;
    }
    const SplitFloat parts = split_float(value);
    static_cast<std::uint16_t*>(weight)[i] = parts.bf16;
    remainder[i] = parts.remainder;
  }
};

/// An op::HostAdamW, with its addresses and scalars looked up.
struct HostUpdate {
  const void* grad = nullptr;
  DType grad_type = DType::fp32;
  Masters masters;
  float* mean = nullptr;
  float* square = nullptr;
  const float* corrections = nullptr;  ///< Null to take the schedule's.
  MatrixSlice strip;
  op::Schedule schedule;
  Range decayed;
  float weight_decay = 0;
  float scale = 1;
};

struct AdamKernel {
  std::string_view instructions;  ///< "avx512", "avx2" or "plain".
  void (*run)(const HostUpdate& update, Range elements);
};

/// Those that this processor can run, the widest first. All give the same bits.
std::vector<AdamKernel> adam_kernels();

}  // namespace parorch
