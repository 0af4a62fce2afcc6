#include "common/data/checkpoint.hpp"

#include <fmt/format.h>

#include <bit>
#include <filesystem>
#include <nlohmann/json.hpp>
#include <set>

#include "common/base/error.hpp"
#include "common/model/family.hpp"
#include "common/model/inventory.hpp"
#include "common/model/lora.hpp"

namespace parorch {
namespace {

float from_bf16(const char* at) { return join_float({load<std::uint16_t>(at), 0}); }

float from_fp16(const char* at) {
  const std::uint32_t bits = load<std::uint16_t>(at);
  const std::uint32_t magnitude = (bits & 0x7fffU) << 13U;
  // The product moves the exponent's bias from 15 to 127, and is exact for subnormals too.
  const float value = (bits & 0x7c00U) == 0x7c00U ? std::bit_cast<float>(magnitude | 0x7f800000U)
                                                  : std::bit_cast<float>(magnitude) * 0x1p112F;
  return (bits & 0x8000U) != 0 ? -value : value;
}

template <float (*Convert)(const char*)>
void convert(const char* from, std::int64_t stride_bytes, std::span<float> values) {
  for (float& value : values) {
    value = Convert(from);
    from += stride_bytes;
  }
}

struct Encoding {
  std::string_view name;
  std::int64_t bytes;
  void (*read)(const char*, std::int64_t, std::span<float>);
};
constexpr std::array kEncodings = {Encoding{"F32", 4, convert<load<float>>},
                                   Encoding{"BF16", 2, convert<from_bf16>},
                                   Encoding{"F16", 2, convert<from_fp16>}};

const Encoding* encoding_of(std::string_view type) {
  const auto* found = std::ranges::find(kEncodings, type, &Encoding::name);
  return found == kEncodings.end() ? nullptr : found;
}

bool strip_prefix(std::string_view& name, std::string_view prefix) {
  if (!name.starts_with(prefix)) return false;
  name.remove_prefix(prefix.size());
  return true;
}

/// As a ParameterSlice has it; empty for what is not a multimodal model's language model.
std::string short_name(std::string_view name, const ModelSpec& model) {
  const ModuleNames& names = model.family->names;
  strip_prefix(name, kAdapterPrefix);
  if (model.multimodal && !name.starts_with(ModuleNames().head)) {
    strip_prefix(name, "model.");
    if (!strip_prefix(name, "language_model.") && !strip_prefix(name, "text_model.")) return "";
  }
  // transformers 5 calls every head alike, and may save it so.
  if (strip_prefix(name, ModuleNames().head)) return std::string(names.head).append(name);
  for (const Family& family : all_families()) {
    if (strip_prefix(name, family.names.prefix)) break;
  }
  std::string own(name);
  const std::size_t at = names.stored_mlp.empty() ? std::string::npos : own.find(names.stored_mlp);
  return at == std::string::npos ? own : own.replace(at, names.stored_mlp.size(), "mlp");
}

/// Older checkpoints store the causal mask and the rotary frequencies, which follow from the
/// config.
bool is_derived(std::string_view name) {
  return name.ends_with(".attn.bias") || name.ends_with(".attention.bias") ||
         name.ends_with(".masked_bias") || name.ends_with("rotary_emb.inv_freq");
}

bool is_prediction_layer(std::string_view name, const ModelSpec& model) {
  const int layer = layer_of(model, name);
  return layer >= model.layers && layer < model.layers + model.prediction_layers;
}

std::string shown(const std::vector<std::int64_t>& shape) { return Json(shape).dump(); }

}  // namespace

std::vector<std::string> files_of(const ModelSpec& model, WeightSet set) {
  if (set == WeightSet::base) return model.weight_files;
  if (!model.lora || model.lora->weight_file.empty()) return {};
  return {model.lora->weight_file};
}

Checkpoint::Checkpoint(const ModelSpec& model, WeightSet set) : model_(model), set_(set) {
  for (const std::string& path : files_of(model, set)) add_file(path);
  if (!model.tied || set != WeightSet::base) return;
  tied_head_ = std::string(model.family->names.head) + ".weight";
  // Of two tied tensors a file keeps one, and it may be the head.
  if (const auto head = entries_.find(tied_head_); head != entries_.end())
    entries_.emplace(name_of(model, embedding_tensors(model).back()), head->second);
}

const char* Checkpoint::description() const {
  return set_ == WeightSet::base ? "config.json" : "adapter_config.json with this model";
}

void Checkpoint::add_file(const std::string& path) {
  for (const StoredTensor& tensor :
       read_safetensors(files_.emplace_back(path), "download or copy it again")) {
    const std::string name = short_name(tensor.name, model_);
    if (name.empty()) {
      other_parts_.push_back(tensor);
      continue;
    }
    const Entry entry{tensor, files_.size() - 1};
    if (const auto [other, added] = entries_.emplace(name, entry); !added) {
      throw InputError(fmt::format("{} is in both {} and {}; keep one checkpoint in a folder",
                                   tensor.name, files_[other->second.file].path(), path));
    }
  }
}

const Checkpoint::Entry& Checkpoint::find(const std::string& name, const StoredForm& form) const {
  const auto found = entries_.find(name);
  if (found == entries_.end()) {
    throw InputError(fmt::format(
        "the weights in {} have no tensor {}; check that they belong to this {}",
        std::filesystem::path(files_.front().path()).parent_path().string(), name, description()));
  }
  const Entry& entry = found->second;
  const auto refusal = [&](const std::string& what) {
    return InputError(fmt::format("{}: {} {}", files_[entry.file].path(), entry.name, what));
  };
  const Encoding* encoding = encoding_of(entry.type);
  if (encoding == nullptr) {
    throw refusal(fmt::format("is {}; save the weights as F32, BF16 or F16", entry.type));
  }
  std::vector<std::int64_t> shape = form.shape;
  // A matrix with one input looks like a vector.
  if (shape.size() == 1 && entry.shape.size() == 2)
    shape.insert(form.transposed ? shape.begin() : shape.end(), 1);
  if (entry.shape != shape) {
    throw refusal(fmt::format("has shape {}, and {} gives {}", shown(entry.shape), description(),
                              shown(shape)));
  }
  if (std::ssize(entry.bytes) != form.tensor_rows() * form.columns * encoding->bytes) {
    throw refusal(fmt::format("has {} bytes, which is not {} {}", entry.bytes.size(), shown(shape),
                              entry.type));
  }
  return entry;
}

Checkpoint::Found Checkpoint::find(const ParameterSlice& slice) const {
  const bool is_fused = entries_.contains(slice.name);
  Found found{
      stored_form(model_, slice, is_fused ? ExpertStorage::fused : ExpertStorage::separate)};
  for (const std::string& name : found.form.names) found.entries.push_back(&find(name, found.form));
  return found;
}

StoredForm Checkpoint::form_of(const ParameterSlice& slice) const {
  Found found = find(slice);
  std::ranges::transform(found.entries, found.form.names.begin(), &Entry::name);
  return found.form;
}

void Checkpoint::check_whole(std::span<const ParameterSlice> slices) const {
  std::set<const Entry*> used;
  for (const ParameterSlice& slice : slices) {
    if (weight_set_of(slice) != set_) continue;
    const Found found = find(slice);
    used.insert(found.entries.begin(), found.entries.end());
  }
  for (const auto& [name, entry] : entries_) {
    if (used.contains(&entry) || is_derived(name) || (!tied_head_.empty() && name == tied_head_))
      continue;
    // transformers saves empty matrices for a shared expert of width 0.
    if (entry.bytes.empty() || is_prediction_layer(name, model_)) continue;
    throw InputError(fmt::format(
        "{}: {} is not part of the model that {} describes, and would be ignored; check "
        "that the two belong together",
        files_[entry.file].path(), entry.name, description()));
  }
}

void Checkpoint::read(const ParameterSlice& slice, std::int64_t first,
                      std::span<float> values) const {
  const auto [form, entries] = find(slice);
  const Placement& place = slice.placement;
  std::set<std::size_t> touched;
  for (std::int64_t i = 0; i < std::ssize(values);) {
    const std::int64_t count = std::min(std::ssize(values) - i, place.run_from(first + i));
    const std::int64_t index = place.whole_index(first + i);
    const std::int64_t row = index / place.columns;
    const Entry& entry = *entries.at(row / form.tensor_rows());
    const Encoding& encoding = *encoding_of(entry.type);
    encoding.read(entry.bytes.data() + form.index_of(row, index % place.columns) * encoding.bytes,
                  (form.transposed ? form.rows : 1) * encoding.bytes, values.subspan(i, count));
    touched.insert(entry.file);
    i += count;
  }
  for (const std::size_t file : touched) files_[file].release_pages();
}

}  // namespace parorch
