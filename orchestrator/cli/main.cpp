#include <csignal>
#include <cstdio>

#include "common/base/error.hpp"
#include "orchestrator/cli/command.hpp"
#include "orchestrator/run/runner.hpp"

namespace {

std::vector<parorch::Command> all_commands() {
  using namespace parorch;
  std::vector<Command> all;
  const auto add = [&](const char* heading, std::initializer_list<Command> commands) {
    for (const Command& command : commands) all.emplace_back(command).heading = heading;
  };
  add("Predict, without a GPU", {plan_command(), explain_command()});
  add("Measure", {exec_command(), tune_command(), sweep_command(), run_command(), submit_command(),
                  status_command()});
  add("Read results and logs",
      {diagnose_command(), report_command(), compare_command(), merge_command(), schema_command()});
  add("Check a cluster", {comm_command(), verify_command(), probe_command(), accept_command()});
  add("Train", {finetune_command(), fetch_command()});
  return all;
}

int fail(const std::exception& error, int exit_code) {
  std::fprintf(stderr, "parorch: %s\n", error.what());
  return exit_code;
}

}  // namespace

int main(int argc, char** argv) {
  using namespace parorch;
  // A closed pipe or a file size limit then fails one write, and does not end a sweep halfway.
  std::signal(SIGPIPE, SIG_IGN);
  std::signal(SIGXFSZ, SIG_IGN);
  try {
    const int exit_code = dispatch(all_commands(), {argv + 1, argv + argc});
    return exit_code == 0 && std::ferror(stdout) != 0 ? 1 : exit_code;
  } catch (const Interrupted& interruption) {
    return fail(interruption, 128 + interruption.signal);
  } catch (const InputError& error) {
    return fail(error, 2);
  } catch (const std::exception& error) {
    return fail(error, 1);
  }
}
