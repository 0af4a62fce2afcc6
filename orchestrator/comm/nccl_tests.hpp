// What nccl-tests and rccl-tests print, as the records that `parorch comm` would have made.
#pragma once

#include <filesystem>
#include <string_view>

#include "orchestrator/record/merge.hpp"

namespace parorch::comm {

/// Whether the text has the headings of their table.
bool is_nccl_tests_output(std::string_view text);

/// One for each row, with its out-of-place time. What is guessed or left out gets a warning.
Records nccl_tests_records(std::string_view text, const std::filesystem::path& file,
                           const Warn& warn);

}  // namespace parorch::comm
