// The peak rates that vendors state, against which MFU is counted.
#pragma once

#include <optional>
#include <string>

#include "common/base/numbers.hpp"

namespace parorch {

/// Dense rates, without sparsity.
struct DataSheet {
  double bf16_tflops = 0;  ///< Tensor cores, summing in fp32.
  double fp32_tflops = 0;  ///< Without TF32.
  double fp8_speedup = 0;  ///< Over bf16; 0 without fp8.
};

/// By the name that the driver gives; nothing for a GPU not listed.
std::optional<DataSheet> data_sheet_of(const std::string& gpu_name);

std::optional<double> peak_flops(const std::string& gpu_name, DType type);

}  // namespace parorch
