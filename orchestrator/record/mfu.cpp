#include "orchestrator/record/mfu.hpp"

#include <algorithm>
#include <array>

namespace parorch {
namespace {

struct Peak {
  std::string_view words;
  double bf16_tflops;  ///< Tensor cores, summing in fp32, without sparsity.
  double fp32_tflops;  ///< Without TF32.
};

/// The first whose words are in the name counts.
constexpr std::array<Peak, 16> kPeaks = {{
    {" H100 PCIe ", 756, 51},
    {" H100 NVL ", 835, 60},
    {" H200 NVL ", 835, 60},
    {" H100 ", 989, 67},
    {" H200 ", 989, 67},
    {" GH200 ", 989, 67},
    {" B200 ", 2250, 75},
    {" A100 ", 312, 19.5},
    {" A40 ", 149.7, 37.4},
    {" A30 ", 165, 10.3},
    {" A10 ", 125, 31.2},
    {" L40S ", 362, 91.6},
    {" L40 ", 181, 90.5},
    {" L4 ", 121, 30.3},
    {" RTX A6000 ", 154.8, 38.7},
    {" RTX 4090 ", 165.2, 82.6},
}};

}  // namespace

std::optional<double> peak_flops(const std::string& gpu_name, DType type) {
  std::string name = " " + gpu_name + " ";
  std::ranges::replace(name, '-', ' ');
  const auto has = [&](std::string_view words) { return name.find(words) != std::string::npos; };
  if (has(" MIG ") || has(" Laptop ")) return std::nullopt;
  for (const Peak& peak : kPeaks) {
    if (has(peak.words)) return 1e12 * (type == DType::bf16 ? peak.bf16_tflops : peak.fp32_tflops);
  }
  return std::nullopt;
}

}  // namespace parorch
