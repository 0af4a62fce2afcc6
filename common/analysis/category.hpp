// What a step's time is sorted into, in a record's breakdown, a trace and a comparison alike.
#pragma once

#include <array>
#include <cstdint>
#include <string_view>

namespace parorch {

/// Those before `communication` are computation.
enum class Category : std::uint8_t {
  matmul,
  attention,
  optimizer,
  other_compute,
  communication,
  copy,
  idle
};
inline constexpr std::array<const char*, 7> kCategoryNames = {
    "matmul", "attention", "optimizer", "other_compute", "communication", "copy", "idle"};

inline std::string_view name_of(Category category) {
  return kCategoryNames.at(static_cast<std::size_t>(category));
}

}  // namespace parorch
