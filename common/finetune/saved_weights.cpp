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

StoredTensor stored_form(const ParameterSlice& slice, std::string name, DType type) {
  std::vector<std::int64_t> shape = {slice.rows, slice.placement.columns};
  if (slice.transposed) std::swap(shape[0], shape[1]);
  if (slice.placement.columns == 1 && !slice.is_adapter) shape = {slice.rows};
  return {std::move(name), type == DType::fp32 ? "F32" : "BF16", shape};
}

class WeightWriter {
 public:
  explicit WeightWriter(const TunedWeights& weights) : weights_(weights) {
    const ModelSpec& model = weights.model;
    if (!model.weight_files.empty() && (model.lora || model.multimodal)) base_.emplace(model);
  }

  [[nodiscard]] const std::optional<Checkpoint>& base() const { return base_; }

  void write(NewFile& file, const ParameterSlice& slice) const {
    constexpr std::int64_t kLines = 512;
    const std::int64_t lines = slice.transposed ? slice.placement.columns : slice.rows;
    for (std::int64_t first = 0; first < lines; first += kLines) {
      const std::vector<float> values = read_lines(slice, {first, std::min(lines, first + kLines)});
      if (weights_.type == DType::fp32) {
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

 private:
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
    base_.value().read(slice, 0, values);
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

  /// The stored tensor's `lines`: rows of the whole, or its columns if it is stored transposed.
  [[nodiscard]] std::vector<float> read_lines(const ParameterSlice& slice, Range lines) const {
    const std::int64_t columns = slice.placement.columns;
    const Placement block = slice.transposed ? Placement{columns, 0, lines.begin, lines.size()}
                                             : Placement{columns, lines.begin, 0, columns};
    const std::int64_t rows = slice.transposed ? slice.rows : lines.size();
    std::vector<float> values =
        slice.frozen ? merged(slice, block, rows) : trained(slice.name, block, rows);
    if (!slice.transposed) return values;
    std::vector<float> turned(values.size());
    for (std::int64_t i = 0; i < std::ssize(values); ++i)
      turned[i % lines.size() * slice.rows + i / lines.size()] = values[i];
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
  const std::vector<ParameterSlice> slices = whole_tensors(weights.model, false);
  std::vector<StoredTensor> tensors;
  for (const ParameterSlice& slice : slices) {
    const std::string prefix(slice.name.starts_with(names.head) ? "" : names.prefix);
    tensors.push_back(stored_form(
        slice, whole != nullptr ? whole->stored_name(slice) : prefix + slice.name, weights.type));
  }
  if (whole != nullptr)
    tensors.insert(tensors.end(), whole->other_parts().begin(), whole->other_parts().end());
  NewFile out(file);
  out.write(safetensors_header(tensors));
  for (const ParameterSlice& slice : slices) writer.write(out, slice);
  for (const StoredTensor& copied : std::span(tensors).subspan(slices.size())) {
    out.write(copied.bytes);
    weights.tick();
  }
  out.close();
}

void write_adapter_weights(const std::filesystem::path& file, const TunedWeights& weights) {
  const ModelSpec& model = weights.model;
  const WeightWriter writer(weights);
  std::string prefix(model.family->names.prefix);
  if (model.multimodal) {
    // PEFT wants the names of the loaded modules, which differ from those in the files.
    const bool is_text_model =
        writer.base() &&
        writer.base()->stored_name(whole_tensors(model, false).front()).find("text_model.") !=
            std::string::npos;
    prefix = is_text_model ? "model.text_model." : "model.language_model.";
  }
  prefix.insert(0, kAdapterPrefix);
  const std::vector<ParameterSlice> slices = whole_tensors(model, true);
  std::vector<StoredTensor> tensors;
  tensors.reserve(slices.size());
  for (const ParameterSlice& slice : slices)
    tensors.push_back(stored_form(slice, prefix + slice.name, weights.type));
  NewFile out(file);
  out.write(safetensors_header(tensors));
  for (const ParameterSlice& slice : slices) writer.write(out, slice);
  out.close();
}

}  // namespace parorch
