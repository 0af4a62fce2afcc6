// Buffers, and the views of them that operations read and write.
#pragma once

#include <algorithm>
#include <cstdint>

#include "common/base/numbers.hpp"

namespace parorch {

enum class MemoryKind : std::uint8_t { weights, gradients, optimizer_states, activations, buffers };
inline constexpr int kMemoryKinds = 5;

/// `pinned` is host memory that the device can copy to and from while it computes.
enum class MemorySpace : std::uint8_t { device, pinned, host };

struct Buffer {
  std::int64_t bytes = 0;
  MemoryKind kind = MemoryKind::activations;
  bool persistent = false;  ///< Kept between steps, and zero at the start. Else it holds garbage.
  MemorySpace space = MemorySpace::device;  ///< All of the host's buffers are persistent.
};

/// A contiguous run of elements. Shapes are row-major and belong to the operation.
struct Tensor {
  std::int32_t buffer = -1;  ///< -1 for an optional operand that is absent.
  DType type = DType::fp32;
  std::int64_t offset = 0;  ///< In elements.
  std::int64_t count = 0;

  explicit operator bool() const { return buffer >= 0; }
  bool operator==(const Tensor&) const = default;

  [[nodiscard]] std::int64_t offset_bytes() const { return offset * size_of(type); }
  [[nodiscard]] std::int64_t bytes() const { return count * size_of(type); }

  /// A slice of an absent tensor is absent.
  [[nodiscard]] Tensor slice(std::int64_t first, std::int64_t length) const {
    return *this ? Tensor{buffer, type, offset + first, length} : Tensor{};
  }
  /// Part `index` of `parts` equal ones.
  [[nodiscard]] Tensor part(std::int64_t index, std::int64_t parts) const {
    return slice(index * (count / parts), count / parts);
  }
};

/// The indices from `begin` up to, but without, `end`.
struct Range {
  std::int64_t begin = 0;
  std::int64_t end = 0;

  [[nodiscard]] PARORCH_PORTABLE std::int64_t size() const { return end - begin; }
  [[nodiscard]] PARORCH_PORTABLE bool contains(std::int64_t i) const {
    return i >= begin && i < end;
  }
  /// The part that lies in `window`, counted from the window's start; it may be empty.
  [[nodiscard]] Range within(Range window) const {
    const std::int64_t first = std::clamp(begin, window.begin, window.end);
    return {first - window.begin, std::clamp(end, first, window.end) - window.begin};
  }
};

/// The elements in `range`, or with `each`, the rows of that many elements.
inline Tensor cut_out(const Tensor& whole, Range range, std::int64_t each = 1) {
  return whole.slice(each * range.begin, each * range.size());
}

/// `count` consecutive elements of a matrix that is `width` columns wide, from column `first` on.
/// Their first and last row may be partial.
struct MatrixSlice {
  std::int64_t width = 1;
  std::int64_t first = 0;
  std::int64_t count = 0;

  [[nodiscard]] PARORCH_PORTABLE std::int64_t rows() const {
    return ceil_div(first + count, width);
  }
  /// The element at that place, or -1 where there is none.
  [[nodiscard]] PARORCH_PORTABLE std::int64_t index(std::int64_t row, std::int64_t column) const {
    const std::int64_t i = row * width + column - first;
    return column >= 0 && i >= 0 && i < count ? i : -1;
  }
};

/// Where a rank's elements lie in a whole, unpadded tensor of `columns` columns. The rank's
/// tensor-parallel block is `block_columns` wide and starts at (`row`, `column`); ZeRO then gives
/// the rank that block's elements from `first` on.
struct Placement {
  std::int64_t columns = 1;
  std::int64_t row = 0;
  std::int64_t column = 0;
  std::int64_t block_columns = 1;
  std::int64_t first = 0;
  /// Unless 0, the block's rows lie in runs of `run_rows`, whose starts are `run_stride` rows
  /// apart.
  std::int64_t run_rows = 0;
  std::int64_t run_stride = 0;

  /// The row-major index in the whole tensor of the rank's element `i`.
  [[nodiscard]] PARORCH_PORTABLE std::int64_t whole_index(std::int64_t i) const {
    const std::int64_t j = first + i;
    std::int64_t down = j / block_columns;
    if (run_rows > 0) down = down / run_rows * run_stride + down % run_rows;
    return (row + down) * columns + column + j % block_columns;
  }
  /// How many elements from `i` on are in one row, and so neighbours in the whole tensor too.
  [[nodiscard]] std::int64_t run_from(std::int64_t i) const {
    return block_columns - (first + i) % block_columns;
  }
};

}  // namespace parorch
