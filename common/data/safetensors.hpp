// The safetensors format: the header's length, the header in JSON, and then the tensors.
#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "common/data/mapped_file.hpp"

namespace parorch {

struct StoredTensor {
  std::string name;
  std::string type;  ///< "F32", "BF16", ...
  std::vector<std::int64_t> shape;
  std::string_view bytes;  ///< In the file; empty in one that is yet to be written.
};

/// Checks that the file holds all that its header promises. Throws InputError, which ends with
/// `remedy`.
std::vector<StoredTensor> read_safetensors(const MappedFile& file, std::string_view remedy);

/// All that comes before the data of these tensors, which follow in this order. Those that have no
/// `bytes` yet are F32 or BF16.
std::string safetensors_header(const std::vector<StoredTensor>& tensors);

}  // namespace parorch
