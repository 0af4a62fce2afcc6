// Writes files so that a crash or a full disk leaves the old contents or the new, never a part.
#pragma once

#include <filesystem>
#include <stdexcept>
#include <string>
#include <string_view>
#include <vector>

namespace parorch {

/// Something that was to be kept could not be written: exit code 1.
class WriteError : public std::runtime_error {
 public:
  WriteError(const std::filesystem::path& path, const std::error_code& cause);
};

/// Writes beside the file, syncs and renames, which holds on NFS and Lustre too. Throws WriteError.
void replace_file(const std::filesystem::path& path, std::string_view text);

/// Makes the folder and tries writing there. Throws InputError.
void require_writable(const std::filesystem::path& folder);

/// Renames a file or folder to the first free PATH.oldN, and returns that.
std::filesystem::path move_aside(const std::filesystem::path& path);

/// One more than the highest of `folder`/1, `folder`/2, ...
long next_number(const std::filesystem::path& folder);

/// Makes the next of those, which so belongs to this process alone. Throws WriteError.
std::filesystem::path claim_numbered(const std::filesystem::path& folder);

/// What claim_numbered has made, in order.
std::vector<std::filesystem::path> numbered_folders(const std::filesystem::path& folder);

/// The absolute path of an option's file, past any link, with its folder made. Throws InputError.
std::filesystem::path file_to_write(const std::string& flag, const std::string& name);

/// Whether it is a file, and not an empty one.
bool has_contents(const std::filesystem::path& file);

}  // namespace parorch
