// The sweeps that come with parorch, found beside the program wherever it is installed.
#pragma once

#include <filesystem>
#include <string>
#include <vector>

namespace parorch {

/// "full", "quick", ...
std::vector<std::string> shipped_sweep_names();

/// A file of the user's wins. Else a bare name stands for NAME.json here, or for the shipped sweep,
/// as does sweeps/NAME.json where there is no such folder. Throws InputError.
std::filesystem::path locate_sweep(const std::filesystem::path& typed);

}  // namespace parorch
