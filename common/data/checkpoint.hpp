// A model's weights in safetensors files. Everything here throws InputError.
#pragma once

#include <map>
#include <span>
#include <string>
#include <vector>

#include "common/data/safetensors.hpp"
#include "common/data/stored_form.hpp"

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

  /// How the files have the slice's whole tensor, and under which names.
  [[nodiscard]] StoredForm form_of(const ParameterSlice& slice) const;

  /// What a multimodal model has beside its language model.
  [[nodiscard]] const std::vector<StoredTensor>& other_parts() const { return other_parts_; }

  /// The slice's elements from `first` on.
  void read(const ParameterSlice& slice, std::int64_t first, std::span<float> values) const;

 private:
  struct Entry : StoredTensor {
    std::size_t file = 0;
  };

  struct Found {
    StoredForm form;
    std::vector<const Entry*> entries;  ///< One for each of the form's names.
  };

  void add_file(const std::string& path);
  /// What says which tensors there should be.
  [[nodiscard]] const char* description() const;
  [[nodiscard]] const Entry& find(const std::string& name, const StoredForm& form) const;
  [[nodiscard]] Found find(const ParameterSlice& slice) const;

  ModelSpec model_;
  WeightSet set_;
  std::string tied_head_;  ///< The head's name; empty unless it is tied.
  std::vector<MappedFile> files_;
  std::map<std::string, Entry> entries_;  ///< By ParameterSlice::name.
  std::vector<StoredTensor> other_parts_;
};

}  // namespace parorch
