// Brings records together, ours and parallelism-benchmark's.
#pragma once

#include <filesystem>
#include <functional>

#include "orchestrator/record/fields.hpp"

namespace parorch {

using Warn = std::function<void(const std::string&)>;

bool is_record(const Json& json);

/// Of an array; anything else is its own only element.
Records elements(Json json);

/// Equal for records that differ only in the order of their fields.
std::string canonical_text(const Json& record);

/// The record, or the array of records, in a file. Whatever else it holds gets a warning.
Records read_records(const std::filesystem::path& file, const Warn& warn);

/// The same of many files, several at a time. The records and warnings keep the files' order.
Records read_all_records(const std::vector<std::filesystem::path>& files, const Warn& warn);

/// The files themselves, and the JSON files anywhere under the folders, sorted. Throws InputError
/// for a path that is not there.
std::vector<std::filesystem::path> json_files(const std::vector<std::filesystem::path>& paths);

/// Drops exact duplicates, and attempts that a later record lists as its own. The rest is sorted
/// by kind of machine, model and layout, so the order of the input does not matter.
Records merge_records(Records records);

}  // namespace parorch
