#include "orchestrator/record/output_file.hpp"

#include <fmt/format.h>
#include <sys/file.h>

#include <unordered_set>

#include "common/base/error.hpp"
#include "common/base/json_file.hpp"
#include "orchestrator/process/descriptor.hpp"
#include "orchestrator/record/files.hpp"
#include "orchestrator/record/merge.hpp"

namespace parorch {

namespace fs = std::filesystem;

OutputFile::OutputFile(const fs::path& path) : path_(file_to_write("--output", path)) {
  if (fs::exists(path_) && access(path_.c_str(), W_OK) != 0) {
    throw InputError(fmt::format("--output {} is not a file that can be written; choose another",
                                 path.string()));
  }
  static_cast<void>(contents());
}

Records OutputFile::contents() const {
  if (!has_contents(path_)) return {};
  Json json = read_json_file(path_);
  if (!json.is_array() && !is_record(json)) {
    throw InputError(fmt::format("--output {} holds no JSON array to add to; choose another file",
                                 path_.string()));
  }
  return elements(std::move(json));
}

void OutputFile::add(const Records& records) const {
  // The file is replaced, so the lock is on its folder. It orders the writers of one host.
  const Descriptor folder(open(path_.parent_path().c_str(), O_RDONLY | O_CLOEXEC));
  flock(folder.get(), LOCK_EX);
  Records all = contents();
  std::unordered_set<std::string> known;
  for (const Json& record : all) known.insert(canonical_text(record));
  for (const Json& record : records) {
    if (known.insert(canonical_text(record)).second) all.push_back(record);
  }
  replace_file(path_, array_text(all));
}

}  // namespace parorch
