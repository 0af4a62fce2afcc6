// A model's weights in safetensors files. Everything here throws InputError.
#pragma once

#include <map>
#include <span>
#include <string>
#include <vector>

#include "common/data/safetensors.hpp"
#include "common/model/spec.hpp"
#include "common/program/program.hpp"

namespace parorch {

class Checkpoint {
 public:
  /// Reads the headers, and checks that the files hold all that those promise.
  explicit Checkpoint(const ModelSpec& model);

  /// Checks that these are the files' tensors: none missing, none of another shape or of a type
  /// that is not read, and none left over that would change what the model computes.
  void check_whole(std::span<const ParameterSlice> slices) const;

  /// The slice's elements from `first` on.
  void read(const ParameterSlice& slice, std::int64_t first, std::span<float> values) const;

 private:
  struct Entry : StoredTensor {
    std::size_t file = 0;
  };

  void add_file(const std::string& path);
  [[nodiscard]] const Entry& find(const ParameterSlice& slice) const;

  std::string tied_head_;  ///< The head's name; empty unless it is tied.
  std::vector<MappedFile> files_;
  std::map<std::string, Entry> entries_;  ///< By ParameterSlice::name.
};

}  // namespace parorch
