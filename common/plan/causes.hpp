// A step's time, by what it is spent on.
#pragma once

#include <array>
#include <cstdint>
#include <numeric>

namespace parorch {

/// The first five keep the device busy, and the next five are exposed communication.
enum class Cause : std::uint8_t {
  matmul,
  attention,
  other_compute,
  recompute,
  optimizer,
  tensor,
  context,
  expert,
  data,
  messages,
  bubble,
  host,
  offload
};
inline constexpr std::size_t kCauses = 13;

struct CauseTimes {
  std::array<double, kCauses> ms{};

  double& operator[](Cause cause) { return ms.at(static_cast<std::size_t>(cause)); }
  double operator[](Cause cause) const { return ms.at(static_cast<std::size_t>(cause)); }

  void add(const CauseTimes& other, double times) {
    for (std::size_t i = 0; i < kCauses; ++i) ms.at(i) += times * other.ms.at(i);
  }
  [[nodiscard]] double sum(Cause first, Cause last) const {
    return std::accumulate(&ms.at(static_cast<std::size_t>(first)),
                           &ms.at(static_cast<std::size_t>(last)) + 1, 0.0);
  }
  [[nodiscard]] double total() const { return sum(Cause::matmul, Cause::offload); }
};

}  // namespace parorch
