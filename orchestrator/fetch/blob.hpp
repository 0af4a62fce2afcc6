// Downloads one file into the cache's blobs, where it appears only once it is whole and checked.
#pragma once

#include "common/hub/cache.hpp"
#include "orchestrator/fetch/progress_bar.hpp"

namespace parorch {

/// Resumes what an earlier try has left, and waits for another process that is at the same file.
/// Throws HubError, and std::system_error if the cache cannot be written.
void download_blob(HubClient& hub, const CachedModel& cached, const RemoteFile& file,
                   ProgressBar& bar);

/// What download_blob has yet to receive.
std::int64_t missing_bytes(const CachedModel& cached, const RemoteFile& file);

/// A name beside `path` that no other process, on any node, is writing.
std::filesystem::path private_draft(const std::filesystem::path& path);

}  // namespace parorch
