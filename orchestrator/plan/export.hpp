// A planned layout as the files that a training stack launches; docs/export.md describes them.
#pragma once

#include <filesystem>
#include <span>

#include "common/plan/search.hpp"

namespace parorch {

struct ExportedFile {
  std::string name;
  std::string text;
};

/// What the job script runs. Its text is for the shell, in which $files is the export's folder.
struct Launch {
  std::vector<std::string> setup;    ///< Lines that come first.
  std::vector<std::string> command;  ///< A flag may share an entry with its value.
  bool on_each_node = true;          ///< Else it runs once, and reaches the other nodes itself.
};

struct Export {
  std::vector<ExportedFile> files;
  std::vector<std::string> notes;  ///< Where a run of the files differs from the plan.
  Launch launch;
};

/// The built-in stacks' names, each of which is also its format's.
std::vector<std::string> export_formats();

/// The files for the absolute path `folder`; nothing is written. Throws InputError for an unknown
/// format, and for a model or a key that it cannot express.
Export export_layout(const std::string& format, const Config& config, const ModelSpec& model,
                     const Hardware& hardware, const std::filesystem::path& folder);

/// A sweep file of the layouts. `keys` is what they have in common.
Json sweep_of(const std::string& name, const Json& keys, std::span<const PlannedLayout> layouts);

/// DeepSpeed's config. Recomputation is not in it, since DeepSpeed leaves that to the model.
Json deepspeed_config(const Config& config);

}  // namespace parorch
