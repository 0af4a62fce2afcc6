#include "common/finetune/saved_model.hpp"

#include <set>

#include "common/base/json_file.hpp"
#include "common/data/safetensors.hpp"
#include "common/finetune/new_folder.hpp"
#include "common/model/family.hpp"
#include "common/train/step.hpp"

namespace parorch {
namespace {

namespace fs = std::filesystem;

/// One for each whole tensor.
std::vector<ParameterSlice> model_tensors(const ModelSpec& model) {
  std::vector<ParameterSlice> slices = build_step({.seq = 1}, model, 0).slices;
  std::set<std::string> seen;
  std::erase_if(slices,
                [&](const ParameterSlice& slice) { return !seen.insert(slice.name).second; });
  return slices;
}

StoredTensor stored_form(const ParameterSlice& slice, const ModelSpec& model, DType type) {
  const ModuleNames& names = model.family->names;
  std::vector<std::int64_t> shape = {slice.rows, slice.placement.columns};
  if (slice.transposed) std::swap(shape[0], shape[1]);
  if (slice.placement.columns == 1) shape = {slice.rows};
  return {slice.name.starts_with(names.head) ? slice.name : std::string(names.prefix) + slice.name,
          type == DType::fp32 ? "F32" : "BF16", shape};
}

/// The stored tensor's `lines`: rows of the whole, or its columns if it is stored transposed.
std::vector<float> read_lines(const Snapshot& snapshot, const ParameterSlice& slice, Range lines) {
  const std::int64_t columns = slice.placement.columns;
  const Placement place = slice.transposed ? Placement{columns, 0, lines.begin, lines.size()}
                                           : Placement{columns, lines.begin, 0, columns};
  std::vector<float> values(lines.size() * (slice.transposed ? slice.rows : columns));
  snapshot.read({"master/" + slice.name, place}, 0, values);
  if (!slice.transposed) return values;
  std::vector<float> turned(values.size());
  for (std::int64_t i = 0; i < std::ssize(values); ++i)
    turned[i % lines.size() * slice.rows + i / lines.size()] = values[i];
  return turned;
}

void write_weights(const fs::path& path, const Snapshot& snapshot, const ModelSpec& model,
                   DType type, const std::function<void()>& tick) {
  constexpr std::int64_t kLines = 512;
  const std::vector<ParameterSlice> slices = model_tensors(model);
  std::vector<StoredTensor> tensors;
  tensors.reserve(slices.size());
  for (const ParameterSlice& slice : slices) tensors.push_back(stored_form(slice, model, type));
  NewFile file(path);
  file.write(safetensors_header(tensors));
  for (std::size_t t = 0; t < slices.size(); ++t) {
    const std::int64_t lines = tensors[t].shape.front();
    for (std::int64_t first = 0; first < lines; first += kLines) {
      const std::vector<float> values =
          read_lines(snapshot, slices[t], {first, std::min(lines, first + kLines)});
      if (type == DType::fp32) {
        file.write_values(values);
      } else {
        // Rounded as in training, so that these are the weights whose loss was measured.
        std::vector<std::uint16_t> rounded(values.size());
        std::ranges::transform(values, rounded.begin(),
                               [](float value) { return split_float(value).bf16; });
        file.write_values(rounded);
      }
      tick();
    }
  }
  file.close();
}

}  // namespace

void save_model(const Snapshot& snapshot, const ModelSpec& model, const fs::path& source,
                const Recipe& recipe, const std::function<void()>& tick) {
  const fs::path config_file = fs::is_directory(source) ? source / "config.json" : source;
  const fs::path draft = draft_of(recipe.save);
  fs::remove_all(draft);
  fs::create_directories(draft);

  Json config = read_json_file(config_file);
  const char* type = recipe.save_dtype == DType::fp32 ? "float32" : "bfloat16";
  // transformers 4.56 renamed it.
  if (config.contains("dtype")) config["dtype"] = type;
  if (config.contains("torch_dtype") || !config.contains("dtype")) config["torch_dtype"] = type;
  write_file(draft / "config.json", config.dump(2) + "\n");
  for (const char* name :
       {"generation_config.json", "tokenizer.json", "tokenizer_config.json", "tokenizer.model",
        "special_tokens_map.json", "added_tokens.json", "vocab.json", "merges.txt",
        "chat_template.jinja", "chat_template.json"}) {
    const fs::path original = config_file.parent_path() / name;
    if (fs::is_regular_file(original)) write_file(draft / name, MappedFile(original).bytes());
  }
  write_weights(draft / "model.safetensors", snapshot, model, recipe.save_dtype, tick);
  write_file(draft / kHistoryFile, describe(snapshot.history()).dump() + "\n");
  commit_draft(recipe.save);
}

}  // namespace parorch
