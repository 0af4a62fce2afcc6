#include "tests/support/sweeps.hpp"

#include <chrono>
#include <thread>

namespace parorch::test {

void SweepDir::write_shell_sweep(const std::string& script, int count) const {
  Json sweep;
  sweep["defaults"] = {{"ranks", 1},
                       {"command", {"sh", "-c", "cd \"$0\"; " + script, "{sweep_dir}", "{seed}"}}};
  for (int seed = 0; seed < count; ++seed) sweep["matrix"]["seed"].push_back(seed);
  write_text(file, sweep.dump());
}

Words SweepDir::arguments(const std::string& verb) const {
  return {verb, file, "--out", out, "--json"};
}

Finished SweepDir::run(const Words& flags, const Environment& env) const {
  return parorch_cli(arguments() + flags, env);
}

Json SweepDir::results() const { return Json::parse(read_text(out + "/results.json")); }

Json column(const Json& array, const std::string& pointer) {
  Json values = Json::array();
  for (const Json& element : array) values.push_back(element.at(Json::json_pointer(pointer)));
  return values;
}

bool eventually(const std::function<bool()>& condition) {
  using namespace std::chrono_literals;
  const auto deadline = std::chrono::steady_clock::now() + 60s;
  while (!condition()) {
    if (std::chrono::steady_clock::now() > deadline) return false;
    std::this_thread::sleep_for(100ms);
  }
  return true;
}

}  // namespace parorch::test
