#include "common/finetune/new_folder.hpp"

#include <fcntl.h>
#include <unistd.h>

namespace parorch {
namespace {

namespace fs = std::filesystem;

[[noreturn]] void fail(const fs::path& path) {
  throw std::system_error(errno, std::generic_category(), "cannot write " + path.string());
}

/// Some file systems refuse this, and need none.
void sync_folder(const fs::path& folder) {
  const int descriptor = open(folder.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC);
  if (descriptor < 0) return;
  fsync(descriptor);
  close(descriptor);
}

}  // namespace

fs::path draft_of(const fs::path& folder) {
  return folder.parent_path() / ("." + folder.filename().string() + ".partial");
}

void commit_draft(const fs::path& folder) {
  sync_folder(draft_of(folder));
  fs::rename(draft_of(folder), folder);
  sync_folder(folder.parent_path());
}

void remove_whole(const fs::path& folder) {
  fs::remove_all(draft_of(folder));
  fs::rename(folder, draft_of(folder));
  fs::remove_all(draft_of(folder));
}

NewFile::NewFile(fs::path path)
    : path_(std::move(path)), file_(std::fopen(path_.c_str(), "wbe"), std::fclose) {
  if (!file_) fail(path_);
}

void NewFile::write(std::string_view bytes) {
  // One sync of many gigabytes at the end would look like a stall.
  constexpr std::size_t kMostUnsyncedBytes = std::size_t{512} << 20U;
  if (std::fwrite(bytes.data(), 1, bytes.size(), file_.get()) != bytes.size()) fail(path_);
  unsynced_bytes_ += bytes.size();
  if (unsynced_bytes_ > kMostUnsyncedBytes) sync();
}

void NewFile::sync() {
  if (std::fflush(file_.get()) != 0 || fsync(fileno(file_.get())) != 0) fail(path_);
  unsynced_bytes_ = 0;
}

void NewFile::close() {
  sync();
  if (std::fclose(file_.release()) != 0) fail(path_);
}

void write_file(const fs::path& path, std::string_view bytes) {
  NewFile file(path);
  file.write(bytes);
  file.close();
}

}  // namespace parorch
