#include "orchestrator/host/capture.hpp"

#include <fmt/format.h>
#include <poll.h>
#include <sys/wait.h>

#include <chrono>
#include <csignal>

#include "orchestrator/process/descriptor.hpp"

namespace parorch {
namespace {

/// Reads both pipes to their end; false if the deadline comes first.
bool read_all(std::array<pollfd, 2> pipes, std::array<std::string, 2>& texts, double deadline_s) {
  using Clock = std::chrono::steady_clock;
  const auto end = Clock::now() + std::chrono::duration<double>(deadline_s);
  while (pipes[0].fd >= 0 || pipes[1].fd >= 0) {
    const std::chrono::duration<double, std::milli> left = end - Clock::now();
    if (left.count() <= 0) return false;
    if (poll(pipes.data(), pipes.size(), static_cast<int>(left.count()) + 1) <= 0) continue;
    for (std::size_t i = 0; i < pipes.size(); ++i) {
      if (pipes.at(i).revents == 0) continue;
      std::array<char, 1 << 14> bytes{};
      const ssize_t count = read(pipes.at(i).fd, bytes.data(), bytes.size());
      if (count > 0) texts.at(i).append(bytes.data(), static_cast<std::size_t>(count));
      if (count == 0) pipes.at(i).fd = -1;
    }
  }
  return true;
}

}  // namespace

Captured capture(const std::vector<std::string>& command, double deadline_s, const Variables& env) {
  const Descriptor nothing(
      checked(open("/dev/null", O_RDONLY | O_CLOEXEC), "cannot open /dev/null"));
  DescriptorPair out = make_pipe();
  DescriptorPair err = make_pipe();
  const pid_t pid = spawn({find_program(command.front(), env),
                           {command.begin() + 1, command.end()},
                           env,
                           nothing.get(),
                           out.child.get(),
                           err.child.get()});
  out.child = Descriptor();
  err.child = Descriptor();

  std::array<std::string, 2> texts;
  if (!read_all({{{out.parent.get(), POLLIN, 0}, {err.parent.get(), POLLIN, 0}}}, texts,
                deadline_s)) {
    // Stuck in a driver, it may never end, so nothing waits for it.
    kill(-pid, SIGKILL);
    return {"", fmt::format("it gave no answer in {} s", deadline_s)};
  }
  int status = 0;
  while (waitpid(pid, &status, 0) < 0 && errno == EINTR) {
  }
  if (status == 0) return {texts[0], ""};
  std::string& said = texts[1];
  said.erase(said.find_last_not_of('\n') + 1);
  if (!said.empty()) return {texts[0], said};
  return {texts[0], WIFEXITED(status) ? fmt::format("it exited with code {}", WEXITSTATUS(status))
                                      : fmt::format("it died of signal {}", WTERMSIG(status))};
}

}  // namespace parorch
