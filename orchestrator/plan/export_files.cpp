#include "orchestrator/plan/export_files.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <fstream>
#include <iterator>
#include <nlohmann/json.hpp>

#include "common/base/error.hpp"
#include "common/base/text.hpp"
#include "common/base/words.hpp"
#include "common/config/stack.hpp"
#include "common/plan/layouts.hpp"
#include "orchestrator/plan/export_formats.hpp"
#include "orchestrator/record/files.hpp"

namespace parorch {
namespace {

/// Each exported file's hash, by name, which tells an earlier export from a user's file or edit.
constexpr const char* kExportHashes = ".parorch-export.json";

std::string moved_aside(const std::filesystem::path& file) {
  return fmt::format("The {} that was there is now {}\n", file.string(), move_aside(file).string());
}

std::string hash_of_file(const std::filesystem::path& file) {
  std::ifstream in(file, std::ios::binary);
  return hash_text(std::string(std::istreambuf_iterator<char>(in), {}));
}

/// Whether the file looks as if parorch had written it for the same purpose as `exported`.
bool is_earlier_export(const std::filesystem::path& file, const Json& exported) {
  const Json earlier = Json::parse(std::ifstream(file), nullptr, false);
  if (!earlier.is_object() ||
      earlier.value("description", Json()) != exported.value("description", Json()))
    return false;
  using Member = Json::object_t::value_type;
  return std::ranges::equal(earlier.get_ref<const Json::object_t&>(),
                            exported.get_ref<const Json::object_t&>(), {}, &Member::first,
                            &Member::first);
}

std::string write_json(const std::string& file, const Json& json) {
  const bool foreign = has_contents(file) && !is_earlier_export(file, json);
  std::string said = foreign ? moved_aside(file) : "";
  replace_file(std::filesystem::absolute(file), json_file_text(json));
  return said;
}

}  // namespace

void require_export_folder(const std::string& folder) {
  if (folder.empty() || folder == "-")
    throw InputError("--export takes a folder; --json prints to standard output");
  if (std::filesystem::exists(folder) && !std::filesystem::is_directory(folder))
    throw InputError(fmt::format("--export takes a folder, and {} is a file", folder));
  require_writable(folder);
}

std::string write_export(const std::string& folder, const std::string& format, const Config& config,
                         const ModelSpec& model, const Hardware& hardware) {
  namespace fs = std::filesystem;
  const fs::path place = fs::absolute(folder).lexically_normal();
  const Export exported = export_layout(format, config, model, hardware, place);
  require_export_folder(folder);
  Json hashes = Json::object();
  if (has_contents(place / kExportHashes)) {
    const Json earlier = Json::parse(std::ifstream(place / kExportHashes), nullptr, false);
    if (earlier.is_object()) hashes = earlier;
  }
  std::string said;
  std::vector<std::string> names;
  for (const auto& [name, text] : exported.files) {
    const fs::path file = fs::path(folder) / name;
    if (fs::is_directory(file) || (has_contents(file) && hashes[name] != hash_of_file(file)))
      said += moved_aside(file);
    replace_file(place / name, text);
    hashes[name] = hash_text(text);
    names.push_back(name);
  }
  replace_file(place / kExportHashes, json_file_text(hashes));
  said += fmt::format("Exported for {}: {}\n", format, joined(names));
  for (const std::string& note : exported.notes) said += fmt::format("  {}\n", note);
  said += fmt::format("  The job is a trial: it runs {} and saves no checkpoint.\n",
                      counted(config.warmup + config.steps, "step"));
  if (format == kOwnStack) said += "  It needs the built-in engine: see parorch --version.\n";
  return said + fmt::format("To launch it: sbatch {}\n", shell_word(fs::path(folder) / kJobScript));
}

std::string write_deepspeed_config(const std::string& file, const Config& best) {
  return write_json(file, deepspeed_config(best)) +
         fmt::format(
             "DeepSpeed config of the best layout without tp, pp, cp or ep ({}): {}{}\n",
             flags_of(layout_keys(best)), file,
             best.recompute == Recompute::none ? "" : "; turn on checkpointing in the model");
}

std::string write_sweep(const std::string& file, const Json& keys,
                        std::span<const PlannedLayout> layouts) {
  return write_json(file, sweep_of(std::filesystem::path(file).stem(), keys, layouts)) +
         fmt::format("To measure the best {}: parorch sweep {}{}\n", layouts.size(),
                     shell_word(file),
                     layouts.front().config.stack_profile
                         ? R"( --command '["python3", "YOUR_SCRIPT", ...]')"
                         : "");
}

}  // namespace parorch
