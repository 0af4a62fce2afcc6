#include "common/finetune/new_folder.hpp"

#include <fcntl.h>
#include <unistd.h>
#include <zlib.h>

#include <algorithm>
#include <vector>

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

constexpr const char* kInnerDraft = ".model.partial";

bool has_only_leftovers(const fs::path& folder) {
  return std::ranges::all_of(fs::directory_iterator(folder), [](const fs::directory_entry& entry) {
    return entry.path().filename() == kInnerDraft || entry.path().filename() == "lost+found";
  });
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

fs::path draft_for_saving(const fs::path& folder) {
  return fs::is_directory(folder) ? folder / kInnerDraft : draft_of(folder);
}

void commit_saved(const fs::path& folder, const fs::path& last) {
  const fs::path draft = folder / kInnerDraft;
  if (!fs::exists(draft)) return commit_draft(folder);
  for (const fs::path& file : std::vector<fs::path>(fs::directory_iterator(draft), {})) {
    if (file.filename() == last) continue;
    fs::remove_all(folder / file.filename());
    fs::rename(file, folder / file.filename());
  }
  sync_folder(folder);
  fs::rename(draft / last, folder / last);
  fs::remove(draft);
  sync_folder(folder);
}

bool is_free_for_saving(const fs::path& folder, const fs::path& last) {
  if (!fs::is_directory(folder)) return !fs::exists(folder);
  return has_only_leftovers(folder) || fs::exists(folder / kInnerDraft / last);
}

void discard_saving(const fs::path& folder, const fs::path& last) {
  // A draft that is partly moved shows whose the files in the folder are.
  if (!fs::exists(folder / kInnerDraft / last) || has_only_leftovers(folder))
    fs::remove_all(draft_for_saving(folder));
}

std::uint32_t crc32_of(std::string_view bytes, std::uint32_t crc) {
  if (bytes.empty()) return crc;  // zlib would take a null pointer for a new start.
  return crc32_z(crc, reinterpret_cast<const Bytef*>(bytes.data()), bytes.size());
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
  checksum_ = crc32_of(bytes, checksum_);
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
