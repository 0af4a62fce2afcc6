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

/// Each has files of its own.
enum class WeightSet : std::uint8_t { base, adapter };

inline WeightSet weight_set_of(const ParameterSlice& slice) {
  return slice.is_adapter ? WeightSet::adapter : WeightSet::base;
}

/// None if those weights start from random values.
std::vector<std::string> files_of(const ModelSpec& model, WeightSet set);

class Checkpoint {
 public:
  /// Reads the headers, and checks that the files hold all that those promise.
  explicit Checkpoint(const ModelSpec& model, WeightSet set = WeightSet::base);

  /// Checks that the slices of this set are the files' tensors: none missing, none of another shape
  /// or of a type that is not read, and none left over that would change what the model computes.
  void check_whole(std::span<const ParameterSlice> slices) const;

  [[nodiscard]] const std::string& stored_name(const ParameterSlice& slice) const {
    return find(slice).name;
  }

  /// What a multimodal model has beside its language model.
  [[nodiscard]] const std::vector<StoredTensor>& other_parts() const { return other_parts_; }

  /// The slice's elements from `first` on.
  void read(const ParameterSlice& slice, std::int64_t first, std::span<float> values) const;

 private:
  struct Entry : StoredTensor {
    std::size_t file = 0;
  };

  void add_file(const std::string& path, const ModelSpec& model);
  /// What says which tensors there should be.
  [[nodiscard]] const char* description() const;
  [[nodiscard]] const Entry& find(const ParameterSlice& slice) const;

  WeightSet set_;
  std::string tied_head_;  ///< The head's name; empty unless it is tied.
  std::vector<MappedFile> files_;
  std::map<std::string, Entry> entries_;  ///< By ParameterSlice::name.
  std::vector<StoredTensor> other_parts_;
};

}  // namespace parorch
