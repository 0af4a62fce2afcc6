#include "orchestrator/fetch/download.hpp"

#include <fmt/format.h>

#include <fstream>

#include "common/base/text.hpp"
#include "orchestrator/fetch/blob.hpp"

namespace parorch {
namespace {

namespace fs = std::filesystem;

void write_small_file(const fs::path& path, const std::string& text) {
  fs::create_directories(path.parent_path());
  const fs::path draft = private_draft(path);
  if (!(std::ofstream(draft) << text << std::flush))
    throw std::system_error(errno, std::generic_category(), draft.string());
  fs::rename(draft, path);
}

/// Relative, so that the cache can be moved.
void link_blob(const fs::path& blob, const fs::path& link) {
  fs::create_directories(link.parent_path());
  const fs::path draft = private_draft(link);
  fs::create_symlink(blob.lexically_relative(link.parent_path()), draft);
  fs::rename(draft, link);
}

class Download {
 public:
  Download(const std::string& id, const Say& say, Say show)
      : id_(id), say_(say), show_(std::move(show)), cached_(id), hub_(id, say) {}

  void run(HubFiles files) {
    const bool known = !commit_.empty();
    if (!want(kConfigFile)) {
      throw HubError(
          "it has no config.json; name a model that transformers can load, and not its adapter or "
          "GGUF version");
    }
    fetch_wanted();
    if (!known) write_small_file(cached_.ref(), commit_);
    if (files == HubFiles::config) return;

    // In the order of their downloads, so that weights in the cache imply the rest.
    for (const char* name : kTokenizerFiles) want(name);
    if (files == HubFiles::weights) {
      for (const char* name : kProcessorFiles) want(name);
      if (!cached_.find_weights()) want_weights();
    }
    fetch_wanted();
  }

 private:
  [[nodiscard]] fs::path place_of(const std::string& name) const {
    return (cached_.snapshot(commit_) / name).lexically_normal();
  }

  /// Whether the model has the file. If the cache lacks it, the next fetch_wanted() gets it.
  bool want(const std::string& name) {
    const fs::path absent = cached_.absent(commit_) / name;
    if (!commit_.empty() && fs::exists(place_of(name))) return true;
    if (!commit_.empty() && fs::exists(absent)) return false;
    const RemoteFile file = hub_.look_up(commit_.empty() ? "main" : commit_, name);
    if (file.state == RemoteFile::State::absent && !commit_.empty()) write_small_file(absent, "");
    if (file.state != RemoteFile::State::present) return false;
    commit_ = file.commit;
    wanted_.push_back(file);
    return true;
  }

  void want_weights() {
    if (want(kWeightsFile)) return;
    if (!want(kWeightsIndexFile)) {
      throw HubError(
          "it has no model.safetensors and no index of shards; load it in transformers, and give "
          "the folder that save_pretrained() writes");
    }
    fetch_wanted();
    for (const std::string& name : shard_names(place_of(kWeightsIndexFile))) {
      if (want(name)) continue;
      throw HubError(
          fmt::format("its index lists {}, which the Hub does not have; tell its owner", name));
    }
  }

  void require_space(std::int64_t bytes) const {
    fs::create_directories(cached_.cache());
    std::error_code unknown;
    const std::uintmax_t free = fs::space(cached_.cache(), unknown).available;
    // Some network file systems report nothing free.
    if (unknown || free == 0 || free >= static_cast<std::uintmax_t>(bytes)) return;
    throw HubError(fmt::format("it takes {}, and {} has {} free; set HF_HOME to a larger disk",
                               format_bytes(bytes), cached_.cache().string(),
                               format_bytes(static_cast<std::int64_t>(free))));
  }

  void fetch_wanted() {
    constexpr std::int64_t kWorthALineBytes = 1'000'000;
    std::int64_t total = 0;
    std::int64_t missing = 0;
    for (const RemoteFile& file : wanted_) {
      total += file.size.value_or(0);
      missing += missing_bytes(cached_, file);
    }
    if (missing > 0) require_space(missing);
    if (missing >= kWorthALineBytes) {
      say_(fmt::format("downloading {} of {} to {}", format_bytes(missing), id_,
                       cached_.cache().string()));
    }
    ProgressBar bar(total, show_);
    for (const RemoteFile& file : std::exchange(wanted_, {})) {
      download_blob(hub_, cached_, file, bar);
      link_blob(cached_.blob(file.etag), place_of(file.name));
      bar.finish_file(file.size.value_or(0));
    }
  }

  std::string id_;
  Say say_;
  Say show_;
  CachedModel cached_;
  HubClient hub_;
  std::string commit_ = cached_.commit();
  std::vector<RemoteFile> wanted_;
};

}  // namespace

void download_model(const std::string& id, HubFiles files, const Say& say, const Say& show) {
  try {
    Download(id, say, show).run(files);
  } catch (const std::system_error& error) {
    throw HubError(
        fmt::format("cannot write the cache in {} ({}); set HF_HOME to a folder with room",
                    CachedModel(id).cache().string(), error.code().message()));
  }
}

}  // namespace parorch
