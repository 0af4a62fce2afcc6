#include "common/finetune/saved_weights.hpp"

#include <set>

#include "common/data/checkpoint.hpp"
#include "common/finetune/new_folder.hpp"
#include "common/model/family.hpp"
#include "common/model/lora.hpp"
#include "common/train/step.hpp"

namespace parorch {
namespace {

/// One for each whole tensor: the adapters', or the others'.
std::vector<ParameterSlice> whole_tensors(const ModelSpec& model, bool adapters) {
  std::vector<ParameterSlice> slices = build_step({.seq = 1}, model, 0).slices;
  std::set<std::string> seen;
  std::erase_if(slices, [&](const ParameterSlice& slice) {
    return slice.is_adapter != adapters || !seen.insert(slice.name).second;
  });
  return slices;
}

/// A whole tensor, as it is saved.
struct SavedTensor {
  ParameterSlice slice;
  StoredForm form;
  DType type;
};

/// Experts are saved as save_pretrained() does, which every version of transformers reads.
StoredForm saved_form(const ModelSpec& model, const ParameterSlice& slice,
                      const std::string& prefix) {
  StoredForm form = stored_form(model, slice, ExpertStorage::separate);
  const std::string_view stored_mlp = model.family->names.stored_mlp;
  for (std::string& name : form.names) {
    const std::size_t at = name.find(".mlp.");
    if (at != std::string::npos && !stored_mlp.empty()) name.replace(at + 1, 3, stored_mlp);
    name.insert(0, prefix);
  }
  return form;
}

class WeightWriter {
 public:
  explicit WeightWriter(const TunedWeights& weights) : weights_(weights) {
    const ModelSpec& model = weights.model;
    const bool has_frozen = model.lora || model.multimodal || model.has_experts();
    if (!model.weight_files.empty() && has_frozen) base_.emplace(model);
  }

  [[nodiscard]] const std::optional<Checkpoint>& base() const { return base_; }

  void write_file(const std::filesystem::path& path, const std::vector<SavedTensor>& tensors,
                  const std::vector<StoredTensor>& copies) const {
    std::vector<StoredTensor> listed;
    for (const SavedTensor& tensor : tensors) {
      for (const std::string& name : tensor.form.names)
        listed.push_back({name, tensor.type == DType::fp32 ? "F32" : "BF16", tensor.form.shape});
    }
    listed.insert(listed.end(), copies.begin(), copies.end());
    NewFile file(path);
    file.write(safetensors_header(listed));
    for (const SavedTensor& tensor : tensors) {
      for (std::int64_t row = 0; row < tensor.slice.rows; row += tensor.form.rows)
        write_matrix(file, tensor, row);
    }
    for (const StoredTensor& copy : copies) {
      file.write(copy.bytes);
      weights_.tick();
    }
    file.close();
  }

 private:
  void write_matrix(NewFile& file, const SavedTensor& tensor, std::int64_t first_row) const {
    constexpr std::int64_t kLines = 512;
    const std::int64_t lines = tensor.form.transposed ? tensor.form.columns : tensor.form.rows;
    for (std::int64_t first = 0; first < lines; first += kLines) {
      const std::vector<float> values =
          read_lines(tensor, first_row, {first, std::min(lines, first + kLines)});
      if (tensor.type == DType::fp32) {
        file.write_values(values);
      } else {
        // Rounded as in training, so that these are the weights whose loss was measured.
        std::vector<std::uint16_t> rounded(values.size());
        std::ranges::transform(values, rounded.begin(),
                               [](float value) { return split_float(value).bf16; });
        file.write_values(rounded);
      }
      weights_.tick();
    }
  }

  /// A block of a tensor [outputs, inputs] that trained.
  [[nodiscard]] std::vector<float> trained(const std::string& name, const Placement& block,
                                           std::int64_t rows) const {
    std::vector<float> values(rows * block.block_columns);
    weights_.snapshot.read({"master/" + name, block}, 0, values);
    return values;
  }

  /// A block of a frozen tensor, plus scale × B · A if it has an adapter.
  [[nodiscard]] std::vector<float> merged(ParameterSlice slice, const Placement& block,
                                          std::int64_t rows) const {
    const std::int64_t width = block.block_columns;
    std::vector<float> values(rows * width);
    slice.placement = block;
    // Without weights to start from, only a selection bias is frozen, and it starts at 0.
    if (base_) base_->read(slice, 0, values);
    if (!weights_.model.lora) return values;
    const LoraSpec& lora = weights_.model.lora.value();
    const auto adapts = [&](const std::string& module) {
      return slice.name.ends_with("." + module + ".weight");
    };
    if (std::ranges::none_of(lora.modules, adapts)) return values;
    const std::string module = slice.name.substr(0, slice.name.rfind('.'));
    const std::vector<float> a =
        trained(module + ".lora_A.weight", {block.columns, 0, block.column, width}, lora.rank);
    const std::vector<float> b =
        trained(module + ".lora_B.weight", {lora.rank, block.row, 0, lora.rank}, rows);
    for (std::int64_t row = 0; row < rows; ++row) {
      for (std::int64_t k = 0; k < lora.rank; ++k) {
        const auto factor = static_cast<float>(lora.scale() * b[row * lora.rank + k]);
        for (std::int64_t i = 0; i < width; ++i)
          values[row * width + i] += factor * a[k * width + i];
      }
    }
    return values;
  }

  /// The `lines` of the matrix that starts at `first_row`: its rows, or its columns if it is stored
  /// transposed.
  [[nodiscard]] std::vector<float> read_lines(const SavedTensor& tensor, std::int64_t first_row,
                                              Range lines) const {
    const auto& [slice, form, type] = tensor;
    const Placement block = form.transposed
                                ? Placement{form.columns, first_row, lines.begin, lines.size()}
                                : Placement{form.columns, first_row + lines.begin, 0, form.columns};
    const std::int64_t rows = form.transposed ? form.rows : lines.size();
    std::vector<float> values =
        slice.frozen ? merged(slice, block, rows) : trained(slice.name, block, rows);
    if (!form.transposed) return values;
    std::vector<float> turned(values.size());
    for (std::int64_t row = 0; row < rows; ++row) {
      const std::int64_t at = form.index_of(row, 0);
      for (std::int64_t line = 0; line < lines.size(); ++line)
        turned[line * rows + at] = values[row * lines.size() + line];
    }
    return turned;
  }

  const TunedWeights& weights_;
  std::optional<Checkpoint> base_;
};

}  // namespace

void write_model_weights(const std::filesystem::path& file, const TunedWeights& weights) {
  const ModuleNames& names = weights.model.family->names;
  const WeightWriter writer(weights);
  const Checkpoint* whole = weights.model.multimodal && writer.base() ? &*writer.base() : nullptr;
  std::vector<SavedTensor> tensors;
  for (const ParameterSlice& slice : whole_tensors(weights.model, false)) {
    const std::string prefix(slice.name.starts_with(names.head) ? "" : names.prefix);
    // Rounding a selection bias would choose other experts.
    const bool exact = !names.selection_bias.empty() && slice.name.ends_with(names.selection_bias);
    tensors.push_back(
        {slice, whole != nullptr ? whole->form_of(slice) : saved_form(weights.model, slice, prefix),
         exact ? DType::fp32 : weights.type});
  }
  writer.write_file(file, tensors,
                    whole != nullptr ? whole->other_parts() : std::vector<StoredTensor>());
}

void write_adapter_weights(const std::filesystem::path& file, const TunedWeights& weights) {
  const ModelSpec& model = weights.model;
  const WeightWriter writer(weights);
  std::string prefix(model.family->names.prefix);
  if (model.multimodal) {
    // PEFT wants the names of the loaded modules, which differ from those in the files.
    const bool is_text_model =
        writer.base() && writer.base()
                                 ->form_of(whole_tensors(model, false).front())
                                 .names.front()
                                 .find("text_model.") != std::string::npos;
    prefix = is_text_model ? "model.text_model." : "model.language_model.";
  }
  prefix.insert(0, kAdapterPrefix);
  std::vector<SavedTensor> tensors;
  for (const ParameterSlice& slice : whole_tensors(model, true))
    tensors.push_back({slice, saved_form(model, slice, prefix), weights.type});
  writer.write_file(file, tensors, {});
}

}  // namespace parorch
