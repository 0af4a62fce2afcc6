// A collective's input, and the check of its output against values that are computed apart.
//
// Inputs are whole numbers that differ by rank and position, and are small enough that every
// partial result is exact in the type, in whatever order the library combines them.
#pragma once

#include <cstddef>
#include <functional>
#include <span>

#include "common/collective/benchmark.hpp"

namespace parorch::comm {

/// A rank within its group.
struct Member {
  int index = 0;
  int size = 1;
};

using WriteBytes = std::function<void(std::int64_t offset, std::span<const std::byte>)>;
using ReadBytes = std::function<void(std::int64_t offset, std::span<std::byte>)>;

/// Piece by piece, so that the host needs no copy of a large buffer.
void write_input(const Case& test, Member member, const WriteBytes& write);

/// Compares every element that the collective gives this member. Empty if all are right; else it
/// says how many are wrong, and which is the first.
std::string check_output(const Case& test, Member member, const ReadBytes& read);

}  // namespace parorch::comm
