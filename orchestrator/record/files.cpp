#include "orchestrator/record/files.hpp"

#include <fmt/format.h>
#include <sys/stat.h>

#include <algorithm>
#include <random>

#include "common/base/error.hpp"
#include "orchestrator/process/descriptor.hpp"

namespace parorch {
namespace {

namespace fs = std::filesystem;

/// Process ids repeat from node to node, so they cannot tell writers apart.
fs::path scratch_file(const fs::path& folder) {
  std::random_device random;
  return folder / fmt::format(".{:08x}{:08x}.tmp", random(), random());
}

Descriptor write_new(const fs::path& path, std::string_view text) {
  Descriptor file(
      checked(open(path.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666), "open"));
  while (!text.empty()) {
    const ssize_t count = write(file.get(), text.data(), text.size());
    if (count < 0 && errno != EINTR) checked(-1, "write");
    text.remove_prefix(static_cast<std::size_t>(std::max<ssize_t>(count, 0)));
  }
  return file;
}

}  // namespace

WriteError::WriteError(const fs::path& path, const std::error_code& cause)
    : std::runtime_error(fmt::format("cannot write {}: {}. What was already saved is intact; fix "
                                     "that and run the same command again",
                                     path.string(), cause.message())) {}

void replace_file(const fs::path& path, std::string_view text) {
  const fs::path scratch = scratch_file(path.parent_path());
  try {
    const Descriptor file = write_new(scratch, text);
    if (struct stat old{}; stat(path.c_str(), &old) == 0) fchmod(file.get(), old.st_mode);
    checked(fsync(file.get()), "fsync");
    fs::rename(scratch, path);
  } catch (const std::system_error& error) {
    unlink(scratch.c_str());
    throw WriteError(path, error.code());
  }
}

void require_writable(const fs::path& folder) {
  const fs::path scratch = scratch_file(folder);
  try {
    fs::create_directories(folder);
    write_new(scratch, "\n");
    unlink(scratch.c_str());
  } catch (const std::system_error& error) {
    unlink(scratch.c_str());
    throw InputError(fmt::format("cannot write in the folder {}: {}; choose another",
                                 folder.string(), error.code().message()));
  }
}

fs::path move_aside(const fs::path& path) {
  for (int number = 1;; ++number) {
    fs::path aside = fmt::format("{}.old{}", path.string(), number);
    if (fs::exists(aside)) continue;
    fs::rename(path, aside);
    return aside;
  }
}

long next_number(const fs::path& folder) {
  const std::vector<fs::path> earlier = numbered_folders(folder);
  return earlier.empty() ? 1 : std::stol(earlier.back().filename()) + 1;
}

fs::path claim_numbered(const fs::path& folder) {
  try {
    fs::create_directories(folder);
    for (long number = next_number(folder);; ++number) {
      fs::path path = folder / std::to_string(number);
      if (fs::create_directory(path)) return path;
    }
  } catch (const std::system_error& error) {
    throw WriteError(folder, error.code());
  }
}

std::vector<fs::path> numbered_folders(const fs::path& folder) {
  constexpr std::size_t kMostDigits = 9;
  std::vector<fs::path> found;
  std::error_code absent;
  for (const fs::directory_entry& entry : fs::directory_iterator(folder, absent)) {
    const std::string name = entry.path().filename();
    if (name.size() <= kMostDigits && name.find_first_not_of("0123456789") == std::string::npos)
      found.push_back(entry);
  }
  std::ranges::sort(found, {}, [](const fs::path& path) { return std::stol(path.filename()); });
  return found;
}

fs::path file_to_write(const std::string& flag, const std::string& name) {
  if (name == "-") throw InputError(flag + " takes a file; --json prints to standard output");
  fs::path path = fs::weakly_canonical(fs::absolute(name));
  if (!path.has_filename() || (fs::exists(path) && !fs::is_regular_file(path))) {
    throw InputError(fmt::format("{} takes a file, and {} is {}", flag, name,
                                 fs::is_other(path) ? "none" : "a folder"));
  }
  require_writable(path.parent_path());
  return path;
}

bool has_contents(const fs::path& file) { return fs::is_regular_file(file) && !fs::is_empty(file); }

}  // namespace parorch
