// Tells sbatch's options from slips of the hand, which would become lines of a batch script.
#pragma once

#include <string>
#include <vector>

namespace parorch {

/// Throws InputError, with the nearest choice, for a long option that sbatch does not have. After a
/// "--" anything passes, as a site's plugins add options, except the flags in `own`.
void check_sbatch_spelling(const std::vector<std::string>& words,
                           const std::vector<std::string>& own);

}  // namespace parorch
