#include "orchestrator/cli/help.hpp"

#include <fmt/format.h>

#include "common/base/terminal.hpp"
#include "common/base/values.hpp"
#include "common/base/words.hpp"
#include "orchestrator/cli/flags.hpp"
#include "orchestrator/host/environment.hpp"

namespace parorch {
namespace {

constexpr std::size_t kFlagColumns = 30;

/// `text` flows down the columns from `indent` on, beside `label` if there is room.
std::string entry(const std::string& label, const std::string& text, std::size_t indent) {
  if (label.size() + 2 > indent) return label + '\n' + paragraph(text, std::string(indent, ' '));
  return paragraph(text, fmt::format("{:{}}", label, indent));
}

std::string entry(const Option& option) {
  const bool has_value = option.name.starts_with('-') && !option.placeholder.empty();
  return entry("  " + first_name(option) + (has_value ? " " + option.placeholder : ""), option.help,
               kFlagColumns);
}

std::string usage_of(const Command& command) {
  std::string usage = "Usage: parorch " + command.name;
  if (!command.operands.empty()) usage += " " + command.operands;
  for (const Option& option : command.options) {
    if (option.name.starts_with('-')) continue;
    usage += option.placeholder.starts_with('?')
                 ? " [" + option.name + option.placeholder.substr(1) + "]"
                 : " " + option.name + option.placeholder;
  }
  return usage +
         (command.rest == Rest::after_dashes ? " [OPTIONS] -- PROGRAM...\n" : " [OPTIONS]\n");
}

std::string back_end_entry(const std::string& name, BackendKind backend) {
  const Host::Worker worker = Host::describe(backend);
  std::vector<std::string> versions;
  for (const auto& item : worker.versions.items())
    versions.push_back(item.key() + " " + plain_text(item.value()));
  std::string state = worker.problem;
  if (state.empty() && backend == BackendKind::cuda) {
    state = worker.gpus.empty() ? "no GPU is visible"
                                : fmt::format("{} x {}", worker.gpus.size(), worker.gpus[0].name);
  }
  const char* between = versions.empty() || state.empty() ? "" : "; ";
  return entry("  " + name, joined(versions) + between + state, 8);
}

/// A long command goes on in the next line, as a shell takes it.
std::string example_text(const Example& example) {
  constexpr std::size_t kMargins = 6;
  std::vector<std::string> lines = {""};
  for (std::size_t start = 0; start < example.line.size();) {
    const std::size_t end = std::min(example.line.find(" --", start + 1), example.line.size());
    if (lines.back().size() + end - start > kTerminalWidth - kMargins) lines.emplace_back();
    lines.back() += example.line.substr(start, end - start);
    start = end;
  }
  return fmt::format("  # {}\n  {}\n", example.purpose, joined(lines, " \\\n   "));
}

std::string keys_text(const Command& command) {
  if (!command.takes_keys) return "";
  std::string text =
      "\n" + paragraph(command.key_help.note +
                       " Defaults are in brackets, and --NAME=false turns a switch off.");
  for (const TopicKeys& topic : key_topics()) {
    const std::vector<Option> options = key_options_of(command, topic);
    if (!options.empty()) text += fmt::format("\n{}:\n", topic.title);
    for (const Option& option : options) text += entry(option);
  }
  return text;
}

std::string manual_line(const std::string& page) {
  return fmt::format("Manual: {}\n", (installed_path("share/doc/parorch/docs") / page).string());
}

}  // namespace

std::string overview(const std::vector<Command>& commands) {
  std::string text =
      "Will a transformer's training fit, which layout is fastest, and why did the job die?\n\n"
      "Usage: parorch COMMAND [OPTIONS]\n";
  std::string heading;
  for (const Command& command : commands) {
    if (command.heading != heading) text += fmt::format("\n{}:\n", heading = command.heading);
    text += entry("  " + command.name, command.summary, 12);
  }
  return text + "\nExamples:\n" + example_text(commands.front().examples.front()) +
         "\nparorch COMMAND --help has more, and parorch --version says what can run here.\n" +
         manual_line("");
}

// The examples come before the keys, which would push them off the screen.
std::string help_of(const Command& command) {
  std::string text =
      fmt::format("{}\n{}\nExamples:\n", paragraph(command.summary), usage_of(command));
  for (const Example& example : command.examples) text += example_text(example);
  text += "\nOptions:\n";
  for (const Option& option : options_of(command)) text += entry(option);
  return text + keys_text(command) + "\n" + manual_line(command.manual_page);
}

std::string version_text() {
  return fmt::format("parorch {} (build {})\n", PARORCH_VERSION, build_id(own_program())) +
         "Back ends:\n" + back_end_entry("cuda", BackendKind::cuda) +
         back_end_entry("cpu", BackendKind::cpu) + entry("Built with:", PARORCH_BUILT_WITH, 13);
}

}  // namespace parorch
