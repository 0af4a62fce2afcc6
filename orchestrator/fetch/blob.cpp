#include "orchestrator/fetch/blob.hpp"

#include <fmt/format.h>
#include <sys/file.h>
#include <sys/stat.h>

#include <random>
#include <thread>

#include "common/base/text.hpp"
#include "orchestrator/fetch/checksum.hpp"
#include "orchestrator/process/descriptor.hpp"

namespace parorch {
namespace {

namespace fs = std::filesystem;

fs::path resumable_draft(const fs::path& blob) { return blob.string() + ".incomplete"; }

/// The lock that huggingface_hub takes. Empty where the file system has no locks.
Descriptor lock_blob(const fs::path& path, const RemoteFile& file, const ProgressBar& bar) {
  using namespace std::chrono_literals;
  fs::create_directories(path.parent_path());
  while (true) {
    Descriptor lock(checked(open(path.c_str(), O_RDWR | O_CREAT | O_CLOEXEC, 0666), path.c_str()));
    if (flock(lock.get(), LOCK_EX | LOCK_NB) == 0) {
      // Some versions of Python's filelock delete the file as they release it.
      if (struct stat held = {}; fstat(lock.get(), &held) != 0 || held.st_nlink > 0) return lock;
    } else if (errno == EWOULDBLOCK) {
      bar.pause("waiting for another process that is downloading " + file.name);
      std::this_thread::sleep_for(100ms);
    } else {
      return {};
    }
  }
}

/// The part of a file that has come so far.
class Draft {
 public:
  /// Only the holder of the blob's lock may take the name that a later process resumes from.
  Draft(const fs::path& blob, bool locked)
      : path_(locked ? resumable_draft(blob) : private_draft(blob)),
        resumable_(locked),
        file_(checked(open(path_.c_str(), O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC, 0666),
                      path_.c_str())),
        size_(static_cast<std::int64_t>(fs::file_size(path_))) {}
  Draft(const Draft&) = delete;
  Draft& operator=(const Draft&) = delete;
  ~Draft() {
    if (std::error_code ignored; !resumable_) fs::remove(path_, ignored);
  }

  [[nodiscard]] const fs::path& path() const { return path_; }
  [[nodiscard]] std::int64_t size() const { return size_; }

  void append(std::string_view bytes) {
    while (!bytes.empty()) {
      const int count =
          checked(static_cast<int>(write(file_.get(), bytes.data(), bytes.size())), path_.c_str());
      bytes.remove_prefix(static_cast<std::size_t>(count));
      size_ += count;
    }
  }

  void clear() {
    checked(ftruncate(file_.get(), 0), path_.c_str());
    size_ = 0;
  }

  void become(const fs::path& blob) {
    checked(fsync(file_.get()), path_.c_str());
    fs::rename(path_, blob);
  }

 private:
  fs::path path_;
  bool resumable_;
  Descriptor file_;
  std::int64_t size_;
};

/// Asks once for the rest. Returns why it is not whole yet, if it is not.
std::optional<std::string> receive_rest(HubClient& hub, const RemoteFile& file, Draft& draft,
                                        ProgressBar& bar) {
  bool first = true;
  auto cut =
      hub.read(file, draft.size(), [&](const HttpResponse& response, std::string_view bytes) {
        // A server that takes no ranges sends the whole file.
        if (std::exchange(first, false) && response.status != 206) draft.clear();
        if (file.size && draft.size() + std::ssize(bytes) > *file.size) {
          fs::remove(draft.path());
          throw HubError(fmt::format("{} is longer than the {} bytes announced; check HF_ENDPOINT",
                                     file.name, *file.size));
        }
        draft.append(bytes);
        bar.advance(draft.size(), std::ssize(bytes));
      });
  if (!file.size) return cut;
  if (draft.size() == *file.size) return std::nullopt;
  return cut.value_or("the answer was too short");
}

void receive(HubClient& hub, const RemoteFile& file, Draft& draft, ProgressBar& bar) {
  constexpr int kMostFruitlessTries = 3;
  if (!file.size || draft.size() > *file.size) draft.clear();
  if (file.size == draft.size()) return;
  std::int64_t furthest = draft.size();
  int fruitless = 0;
  while (const auto cut = receive_rest(hub, file, draft, bar)) {
    fruitless = draft.size() > furthest ? 0 : fruitless + 1;
    furthest = std::max(furthest, draft.size());
    if (fruitless == kMostFruitlessTries) {
      throw HubError(
          fmt::format("the connection keeps breaking after {} of {} ({}); the same command resumes",
                      format_bytes(draft.size()), file.name, *cut));
    }
    std::this_thread::sleep_for(std::chrono::seconds(fruitless));
  }
}

}  // namespace

void download_blob(HubClient& hub, const CachedModel& cached, const RemoteFile& file,
                   ProgressBar& bar) {
  const fs::path blob = cached.blob(file.etag);
  if (fs::exists(blob)) return;
  const Descriptor lock = lock_blob(cached.lock(file.etag), file, bar);
  if (fs::exists(blob)) return;
  fs::create_directories(blob.parent_path());
  Draft draft(blob, static_cast<bool>(lock));
  // What an earlier process has left may be the damaged part, and earns a second try.
  for (bool inherited = draft.size() > 0;; inherited = false) {
    receive(hub, file, draft, bar);
    bar.pause("checking " + file.name);
    if (matches_etag(draft.path(), file.etag)) break;
    draft.clear();
    if (inherited) continue;
    fs::remove(draft.path());
    throw HubError(fmt::format(
        "{} does not have the Hub's checksum, and was deleted; try again, and if it stays so check "
        "the proxy or mirror",
        file.name));
  }
  draft.become(blob);
}

std::int64_t missing_bytes(const CachedModel& cached, const RemoteFile& file) {
  const fs::path blob = cached.blob(file.etag);
  if (fs::exists(blob)) return 0;
  std::error_code no_draft;
  const auto held = static_cast<std::int64_t>(fs::file_size(resumable_draft(blob), no_draft));
  return std::max<std::int64_t>(file.size.value_or(0) - (no_draft ? 0 : held), 0);
}

fs::path private_draft(const fs::path& path) {
  return fmt::format("{}.{:08x}.incomplete", path.string(), std::random_device()());
}

}  // namespace parorch
