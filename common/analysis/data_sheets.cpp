#include "common/analysis/data_sheets.hpp"

#include <algorithm>
#include <array>

namespace parorch {
namespace {

struct NamedSheet {
  std::string_view words;
  DataSheet sheet;
};

/// The first whose words are in the name counts. A GeForce sums in fp32 at half its headline rate.
constexpr std::array<NamedSheet, 18> kDataSheets = {{
    {" H100 PCIe ", {756, 51, 2}},
    {" H100 NVL ", {835, 60, 2}},
    {" H200 NVL ", {835, 60, 2}},
    {" H100 ", {989, 67, 2}},
    {" H200 ", {989, 67, 2}},
    {" GH200 ", {989, 67, 2}},
    {" B200 ", {2250, 75, 2}},
    {" GB200 ", {2500, 80, 2}},
    {" A100 ", {312, 19.5, 0}},
    {" A40 ", {149.7, 37.4, 0}},
    {" A30 ", {165, 10.3, 0}},
    {" A10 ", {125, 31.2, 0}},
    {" L40S ", {362, 91.6, 2}},
    {" L40 ", {181, 90.5, 2}},
    {" L4 ", {121, 30.3, 2}},
    {" RTX A6000 ", {154.8, 38.7, 0}},
    {" RTX 4090 ", {165.2, 82.6, 2}},
    {" RTX 5090 ", {209.5, 104.8, 2}},
}};

}  // namespace

std::optional<DataSheet> data_sheet_of(const std::string& gpu_name) {
  std::string name = " " + gpu_name + " ";
  std::ranges::replace(name, '-', ' ');
  const auto has = [&](std::string_view words) { return name.find(words) != std::string::npos; };
  if (has(" MIG ") || has(" Laptop ")) return std::nullopt;
  for (const auto& [words, sheet] : kDataSheets) {
    if (has(words)) return sheet;
  }
  return std::nullopt;
}

std::optional<double> peak_flops(const std::string& gpu_name, DType type) {
  const std::optional<DataSheet> sheet = data_sheet_of(gpu_name);
  if (!sheet) return std::nullopt;
  return 1e12 * (type == DType::bf16 ? sheet->bf16_tflops : sheet->fp32_tflops);
}

}  // namespace parorch
