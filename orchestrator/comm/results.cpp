#include "orchestrator/comm/results.hpp"

#include <algorithm>
#include <set>

#include "common/base/text_file.hpp"
#include "orchestrator/comm/nccl_tests.hpp"

namespace parorch::comm {

Results read_results(const std::vector<std::filesystem::path>& paths, const Warn& warn) {
  namespace fs = std::filesystem;
  constexpr std::int64_t kMostBytes = 256'000'000;
  Records records;
  const auto add_output = [&](const fs::path& file) {
    std::error_code error;
    if (file.extension() == ".json" || !fs::is_regular_file(file, error)) return false;
    try {
      const std::string text = read_text_file(file, kMostBytes);
      if (!is_nccl_tests_output(text)) return false;
      std::ranges::move(nccl_tests_records(text, file, warn), std::back_inserter(records));
      return true;
    } catch (const InputError&) {
      return false;  // If it was named, reading it as JSON says why.
    }
  };
  std::vector<fs::path> all = json_files(paths);
  std::vector<fs::path> files = all;
  std::erase_if(files, add_output);
  const std::set<fs::path> extensions = {".txt", ".log", ".out"};
  for (const fs::path& path : paths) {
    std::error_code is_a_file;
    for (const fs::directory_entry& entry : fs::directory_iterator(path, is_a_file)) {
      if (extensions.contains(entry.path().extension()) && add_output(entry)) all.push_back(entry);
    }
  }
  std::ranges::move(read_all_records(files, warn), std::back_inserter(records));
  return {merge_records(std::move(records)), std::move(all)};
}

}  // namespace parorch::comm
