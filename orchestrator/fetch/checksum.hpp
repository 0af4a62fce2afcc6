// The Hub's ETags are checksums: SHA-256 for a large file, and Git's SHA-1 for a small one.
#pragma once

#include <filesystem>
#include <string>

namespace parorch {

/// Also true for an ETag that is no checksum, as a mirror may send.
bool matches_etag(const std::filesystem::path& file, const std::string& etag);

}  // namespace parorch
