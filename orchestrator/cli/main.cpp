#include <csignal>
#include <cstdio>

#include "common/base/error.hpp"
#include "orchestrator/cli/command.hpp"
#include "orchestrator/run/runner.hpp"

namespace {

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
    const int exit_code = dispatch(
        {
            run_command(),     sweep_command(),    exec_command(),   finetune_command(),
            fetch_command(),   submit_command(),   status_command(), merge_command(),
            report_command(),  verify_command(),   plan_command(),   explain_command(),
            tune_command(),    probe_command(),    comm_command(),   accept_command(),
            compare_command(), diagnose_command(), schema_command(),
        },
        {argv + 1, argv + argc});
    return exit_code == 0 && std::ferror(stdout) != 0 ? 1 : exit_code;
  } catch (const Interrupted& interruption) {
    return fail(interruption, 128 + interruption.signal);
  } catch (const InputError& error) {
    return fail(error, 2);
  } catch (const std::exception& error) {
    return fail(error, 1);
  }
}
