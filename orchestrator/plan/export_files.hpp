// Writes what --export, --emit and --emit-deepspeed ask for. A file that is in the way, and that is
// not as parorch left it, is renamed to FILE.oldN. Each function returns what to tell the user.
#pragma once

#include "orchestrator/plan/export.hpp"

namespace parorch {

/// Throws InputError unless the folder exists or can be made, and takes files.
void require_export_folder(const std::string& folder);

/// Writes export_layout's files, or nothing if that throws.
std::string write_export(const std::string& folder, const std::string& format, const Config& config,
                         const ModelSpec& model, const Hardware& hardware);

std::string write_deepspeed_config(const std::string& file, const Config& best);

std::string write_sweep(const std::string& file, const Json& keys,
                        std::span<const PlannedLayout> layouts);

}  // namespace parorch
