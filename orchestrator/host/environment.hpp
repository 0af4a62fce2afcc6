// Where this process finds itself.
#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <vector>

namespace parorch {

std::optional<std::string> variable(const char* name);

bool in_slurm_allocation();

/// Slurm's name for this node, else the host's.
std::string node_name();

std::filesystem::path own_program();

/// The linker's hash of a program, which tells two builds of one version apart; empty if the file
/// is not there.
std::string build_id(const std::filesystem::path& program);

/// Under the folder that has bin/parorch.
std::filesystem::path installed_path(const std::filesystem::path& relative);

/// Of a file that comes with parorch, such as "sweeps/full.json", wherever that is installed.
std::filesystem::path shipped_path(const std::filesystem::path& name);

}  // namespace parorch
