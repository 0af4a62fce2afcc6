// Where the ids lie in a file of tokens, and of which type they are.
#pragma once

#include <cstdint>
#include <optional>

#include "common/config/config.hpp"
#include "common/data/mapped_file.hpp"

namespace parorch {

struct TokenLayout {
  std::size_t start = 0;  ///< In bytes.
  std::int64_t count = 0;
  int item_bytes = 2;
  bool is_signed = false;
  bool big_endian = false;
};

/// Of a .npy array, Megatron's .bin with its .idx, llm.c's .bin, or raw ids of `raw_type`. Throws
/// InputError for what is none of these, or looks like raw ids of another width.
TokenLayout token_layout(const MappedFile& file, std::optional<TokenType> raw_type);

}  // namespace parorch
