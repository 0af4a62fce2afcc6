// What calls of NCCL come to when every peer is taken to hold this rank's data: what is written
// into the rank's buffers, and how long the links would have needed. Nothing here touches a GPU.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "common/analysis/standin_settings.hpp"

namespace parorch::standin {

/// In the order of ncclDataType_t.
enum class Type : std::uint8_t { i8, u8, i32, u32, i64, u64, f16, f32, f64, bf16, e4m3, e5m2 };
inline constexpr int kTypes = 12;

std::size_t size_of(Type type);
constexpr bool is_integer(Type type) { return type < Type::f16; }

/// How the peers' equal values combine.
struct Reduction {
  enum class Kind : std::uint8_t { same, sum, product } kind = Kind::same;
  double factor = 1;                    ///< Of each term of a sum,
  const void* device_factor = nullptr;  ///< or where the device has it, in the data's type.
};

struct Call {
  enum class Kind : std::uint8_t {
    all_reduce,
    all_gather,
    reduce_scatter,
    broadcast,
    reduce,
    send,
    receive
  };
  Kind kind = Kind::all_reduce;
  const void* from = nullptr;
  void* to = nullptr;
  std::size_t count = 0;  ///< As NCCL has it: of one rank's part, where there are parts.
  Type type = Type::f32;
  int peer = 0;  ///< Or the root, counted within the group.
  Reduction reduction;
};

struct Group {
  std::vector<int> ranks;
  int index = 0;  ///< This rank's.

  [[nodiscard]] int size() const { return static_cast<int>(ranks.size()); }
};

struct Write {
  enum class Kind : std::uint8_t { copy, scale, power, random, zero };
  Kind kind = Kind::copy;
  Type type = Type::u8;
  int copies = 1;  ///< One after another.
  const void* from = nullptr;
  void* to = nullptr;
  std::size_t bytes = 0;  ///< Of one copy.
  double number = 1;      ///< The factor or the exponent.
  const void* device_factor = nullptr;
};

struct Answer {
  std::vector<Write> writes;
  double ms = 0;
  /// Integers were to come from a peer, whose values nothing here can tell. They are not written.
  bool unknown_integers = false;
};

/// Of calls that start together, as between ncclGroupStart and ncclGroupEnd.
Answer answer(std::span<const Call> calls, const Group& group, const StandInSettings& settings);

}  // namespace parorch::standin
