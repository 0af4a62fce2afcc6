#include "common/model/load.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <nlohmann/json.hpp>
#include <set>
#include <span>

#include "common/base/error.hpp"
#include "common/base/json_file.hpp"
#include "common/base/spelling.hpp"
#include "common/hub/cache.hpp"
#include "common/model/family.hpp"

namespace parorch {
namespace {

namespace fs = std::filesystem;

std::vector<std::string> shard_files(const fs::path& index) {
  std::vector<std::string> files;
  for (const std::string& name : shard_names(index)) {
    files.push_back(index.parent_path() / name);
    if (fs::exists(files.back())) continue;
    throw InputError(fmt::format("{} is missing, though {} lists it; download it again",
                                 files.back(), index.filename().string()));
  }
  return files;
}

std::vector<std::string> weight_files(const fs::path& folder) {
  if (const fs::path single = folder / kWeightsFile; fs::exists(single)) return {single};
  if (const fs::path index = folder / kWeightsIndexFile; fs::exists(index)) {
    return shard_files(index);
  }
  const std::set<std::string> formats = {".safetensors", ".pt", ".pth",    ".ckpt",
                                         ".gguf",        ".h5", ".msgpack"};
  for (const fs::directory_entry& entry : fs::directory_iterator(folder)) {
    const std::string name = entry.path().filename();
    const bool pickled = name.find("model") != std::string::npos && name.ends_with(".bin");
    if (!pickled && !formats.contains(entry.path().extension())) continue;
    throw InputError(fmt::format(
        "{} holds weights that parorch cannot read; it needs model.safetensors, or "
        "model.safetensors.index.json and its shards, as save_pretrained() writes them. For random "
        "weights, copy config.json to a folder of its own",
        entry.path().string()));
  }
  return {};
}

/// The Hub's cache keeps a model in models--OWNER--NAME/snapshots/REVISION.
std::string folder_name(const fs::path& folder) {
  const std::string cached = folder.parent_path().parent_path().filename();
  if (cached.starts_with("models--")) return cached.substr(cached.rfind("--") + 2);
  return folder.filename();
}

ModelSpec read_named_config(const fs::path& file, const std::string& name) {
  const Json json = read_settings_file(file);
  return at_place(name + ":", [&] { return read_config(json); });
}

ModelSpec load_cached(const std::string& id) {
  const auto folder = CachedModel(id).find(HubFiles::config);
  if (!folder) {
    throw InputError(fmt::format(
        "model \"{}\" is not a preset, an existing path, or in the Hugging Face cache", id));
  }
  ModelSpec model = read_named_config(*folder / kConfigFile, id);
  model.name = id;
  return model;
}

ModelSpec load_hugging_face(const fs::path& path) {
  const fs::path file = fs::absolute(config_file_of(path)).lexically_normal();
  if (file.extension() == ".safetensors") {
    throw InputError(fmt::format("{} holds only weights; name its folder", file.string()));
  }
  ModelSpec model = read_named_config(file, file);
  const bool in_own_folder = file.filename() == kConfigFile;
  model.name = in_own_folder ? folder_name(file.parent_path()) : file.stem().string();
  if (in_own_folder && !model.quantized) model.weight_files = weight_files(file.parent_path());
  return model;
}

}  // namespace

fs::path config_file_of(const std::string& model) {
  const fs::path path = is_hub_id(model) ? CachedModel(model).find(HubFiles::config).value_or(model)
                                         : fs::path(model);
  return fs::is_directory(path) ? path / kConfigFile : path;
}

bool is_reserved_preset(const std::string& name) {
  const ModelSpec* preset = find_preset(name);
  if (preset == nullptr) return false;
  const auto original = std::span(preset->family->presets).first(preset->family->reserved_presets);
  return std::ranges::count(original, preset->name, &Preset::name) > 0;
}

const ModelSpec* preset_named(const std::string& name) {
  const ModelSpec* preset = find_preset(name);
  std::error_code ignored;
  return preset != nullptr && (is_reserved_preset(name) || !fs::exists(name, ignored)) ? preset
                                                                                       : nullptr;
}

ModelSpec load_model(const std::string& name_or_path) {
  if (const ModelSpec* preset = preset_named(name_or_path)) return *preset;
  std::error_code ignored;
  if (fs::exists(name_or_path, ignored)) return load_hugging_face(name_or_path);
  if (is_hub_id(name_or_path)) return load_cached(name_or_path);
  if (name_or_path.find('/') != std::string::npos) {
    throw InputError(fmt::format(
        "model \"{}\" is neither a preset nor an existing path; a Hugging Face id is OWNER/NAME",
        name_or_path));
  }
  throw InputError(fmt::format(
      "unknown model \"{}\": it is not a preset, Hugging Face folder, or id such as OWNER/NAME; {}",
      name_or_path, suggestion(name_or_path, preset_names())));
}

}  // namespace parorch
