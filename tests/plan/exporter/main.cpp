// test-exporter FORMAT HARDWARE KEYS FOLDER: exports one layout, whether or not plan would pick it.
#include <iostream>

#include "common/config/resolve.hpp"
#include "orchestrator/plan/export_files.hpp"

int main(int count, char** words) try {
  using namespace parorch;
  if (count != 5) return 2;
  const Resolved run = resolve_defaults(Json::parse(words[3]));
  std::cout << write_export(words[4], words[1], run.config, run.model, load_hardware(words[2]));
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
