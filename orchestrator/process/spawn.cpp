#include "orchestrator/process/spawn.hpp"

#include <fmt/format.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

#include <boost/version.hpp>
#include <csignal>
#include <fstream>
#include <sstream>

#ifndef __clang__
// GCC 12 misreads an assignment to a vector inside Boost's launcher.
#pragma GCC diagnostic ignored "-Warray-bounds"
#pragma GCC diagnostic ignored "-Wrestrict"
#pragma GCC diagnostic ignored "-Wstringop-overflow"
#endif

// Many clusters run kernels from before pidfd_open.
#define BOOST_PROCESS_V2_DISABLE_PIDFD_OPEN
#if BOOST_VERSION < 108600
#define BOOST_PROCESS_V2_SEPARATE_COMPILATION
#define BOOST_PROCESS_USE_STD_FS
// With the standard filesystem, it uses these without including them.
#include <boost/io/quoted.hpp>
#include <boost/optional.hpp>
#include <boost/type_traits.hpp>
// Last, after what it needs.
#include <boost/process/v2/src.hpp>
#endif
#include <boost/asio/io_context.hpp>
#include <boost/process/v2/process.hpp>
#include <boost/process/v2/stdio.hpp>

#include "common/base/error.hpp"

namespace parorch {
namespace {

namespace bp = boost::process::v2;
using boost::system::error_code;

/// A Boost.Process initialiser. Its hooks run in the child, between fork and exec.
struct Isolate {
  Isolation isolation;
  pid_t parent;

  template <class... Unused>
  error_code on_exec_setup(Unused&&... /*launch*/) const {
    for (int number = 1; number < NSIG; ++number) std::signal(number, SIG_DFL);
    sigset_t none;
    sigemptyset(&none);
    sigprocmask(SIG_SETMASK, &none, nullptr);
#ifdef SYS_close_range
    constexpr unsigned kCloseOnExec = 1U << 2U;
    syscall(SYS_close_range, 3U, ~0U, kCloseOnExec);
#endif
    if (isolation == Isolation::session) {
      setsid();
    } else {
      setpgid(0, 0);
      prctl(PR_SET_PDEATHSIG, SIGKILL);
      if (getppid() != parent) _exit(1);
    }
    return {};
  }

  /// The launcher would call exit(), which flushes the parent's buffers a second time.
  template <class... Unused>
  void on_exec_error(Unused&&... /*launch*/) const {
    _exit(1);
  }
};

bool is_executable(const std::filesystem::path& path) {
  std::error_code ignored;
  return std::filesystem::is_regular_file(path, ignored) && access(path.c_str(), X_OK) == 0;
}

/// The kernel reports both of these faults in words that point at the wrong file.
void check_interpreter(const std::filesystem::path& program) {
  std::string head(256, '\0');
  if (!std::ifstream(program, std::ios::binary).read(head.data(), 256).gcount()) return;
  if (!head.starts_with("#!")) {
    if (head.starts_with("\177ELF")) return;
    throw InputError(
        fmt::format("{} has no #! line: put its interpreter before it, as in "
                    "`python3 {}`",
                    program.string(), program.string()));
  }
  head.erase(0, head.find_first_not_of(" \t", 2));
  const std::string interpreter = head.substr(0, head.find_first_of(std::string(" \t\n\0", 4)));
  if (interpreter.ends_with('\r')) {
    throw InputError(
        fmt::format("{} has Windows line ends: convert it with dos2unix", program.string()));
  }
  if (!is_executable(interpreter)) {
    throw InputError(fmt::format("{} asks for the interpreter {}, which is not there",
                                 program.string(), interpreter));
  }
}

std::filesystem::path search_path(const std::string& name, const Variables& env) {
  const auto path = env.find("PATH");
  std::istringstream folders(path == env.end() ? "/usr/local/bin:/usr/bin:/bin" : path->second);
  for (std::string folder; std::getline(folders, folder, ':');) {
    auto candidate = std::filesystem::path(folder.empty() ? "." : folder) / name;
    if (is_executable(candidate)) return candidate;
  }
  std::error_code ignored;
  const bool here = std::filesystem::is_regular_file(name, ignored);
  throw InputError(fmt::format("command '{}' was not found on the PATH{}", name,
                               here ? "; for the file in this folder write ./" + name : ""));
}

}  // namespace

Variables inherited_environment() {
  Variables env;
  for (char** entry = environ; *entry != nullptr; ++entry) {
    const std::string_view text = *entry;
    const std::size_t equals = text.find('=');
    if (equals != std::string_view::npos) {
      env.emplace(text.substr(0, equals), text.substr(equals + 1));
    }
  }
  return env;
}

pid_t spawn(const SpawnRequest& request) {
  std::vector<std::string> entries;
  for (const auto& [name, value] : request.env) {
    entries.emplace_back(name).append("=").append(value);
  }
  std::vector<const char*> env;
  env.reserve(entries.size() + 1);
  for (const std::string& entry : entries) env.push_back(entry.c_str());
  env.push_back(nullptr);

  // A context of its own: the launcher makes the child rebuild every descriptor of the one given.
  boost::asio::io_context io;
  bp::posix::default_launcher launcher;
  launcher.env = env.data();
  error_code error;
  auto child = launcher(io.get_executor(), error, request.program.string(), request.arguments,
                        bp::process_stdio{request.in, request.out, request.err},
                        Isolate{request.isolation, getpid()});
  if (error) {
    if (launcher.pid > 0) waitpid(launcher.pid, nullptr, 0);
    throw std::system_error(error.value(), std::generic_category(),
                            "cannot start " + request.program.string());
  }
  child.detach();
  return launcher.pid;
}

std::filesystem::path find_program(const std::string& name, const Variables& env) {
  std::filesystem::path program = name;
  if (name.find('/') == std::string::npos) program = search_path(name, env);
  std::error_code ignored;
  if (!std::filesystem::is_regular_file(program, ignored)) {
    throw InputError(fmt::format("command '{}' was not found: there is no such file", name));
  }
  if (!is_executable(program)) {
    throw InputError(fmt::format(
        "command '{}' is not executable: chmod +x it, or put its interpreter before it", name));
  }
  check_interpreter(program);
  return program;
}

}  // namespace parorch
