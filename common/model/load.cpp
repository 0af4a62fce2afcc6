#include "common/model/load.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <nlohmann/json.hpp>
#include <set>

#include "common/base/error.hpp"
#include "common/base/json_file.hpp"
#include "common/base/spelling.hpp"
#include "common/base/values.hpp"
#include "common/base/words.hpp"

namespace parorch {
namespace {

namespace fs = std::filesystem;

std::vector<std::string> shard_files(const fs::path& index) {
  const Json json = read_json_file(index);
  if (!json.contains("weight_map") || json["weight_map"].empty()) {
    throw InputError(fmt::format("{} has no weight_map", index.string()));
  }
  std::set<std::string> files;
  for (const Json& name : json["weight_map"]) files.insert(index.parent_path() / plain_text(name));
  for (const std::string& file : files) {
    if (fs::exists(file)) continue;
    throw InputError(fmt::format("{} is missing, though {} lists it; download it again", file,
                                 index.filename().string()));
  }
  return {files.begin(), files.end()};
}

std::vector<std::string> weight_files(const fs::path& folder) {
  if (const fs::path single = folder / "model.safetensors"; fs::exists(single)) return {single};
  if (const fs::path index = folder / "model.safetensors.index.json"; fs::exists(index)) {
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

ModelSpec load_hugging_face(const fs::path& path) {
  const fs::path file =
      fs::absolute(fs::is_directory(path) ? path / "config.json" : path).lexically_normal();
  if (file.extension() == ".safetensors") {
    throw InputError(fmt::format("{} holds only weights; name its folder", file.string()));
  }
  const Json json = read_settings_file(file);
  ModelSpec model;
  try {
    model = read_config(json);
  } catch (const InputError& error) {
    throw InputError(fmt::format("{}: {}", file.string(), error.what()));
  }
  const bool in_own_folder = file.filename() == "config.json";
  model.name = in_own_folder ? folder_name(file.parent_path()) : file.stem().string();
  if (in_own_folder) model.weight_files = weight_files(file.parent_path());
  return model;
}

}  // namespace

ModelSpec load_model(const std::string& name_or_path) {
  if (const ModelSpec* preset = find_preset(name_or_path)) return *preset;
  std::error_code ignored;
  if (fs::exists(name_or_path, ignored)) return load_hugging_face(name_or_path);
  if (name_or_path.find('/') != std::string::npos) {
    throw InputError(
        fmt::format("model \"{}\" is no preset and no path that exists; a model on the Hugging "
                    "Face Hub must be downloaded first (hf download NAME --local-dir DIR)",
                    name_or_path));
  }
  throw InputError(fmt::format("unknown model \"{}\"; {}, or a Hugging Face folder", name_or_path,
                               suggestion(name_or_path, preset_names())));
}

}  // namespace parorch
