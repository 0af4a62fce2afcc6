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

}  // namespace

std::string overview(const std::vector<Command>& commands) {
  std::string text =
      "Finds which way of splitting a transformer's training is fastest, and which fail.\n\n"
      "Usage: parorch COMMAND [OPTIONS]\n\n";
  for (const Command& command : commands) text += entry("  " + command.name, command.summary, 12);
  return text +
         "\nparorch COMMAND --help lists a command's options, and parorch --version the back "
         "ends.\n"
         "\nExample:\n  " +
         commands.front().example + "\n";
}

// The example comes before the keys, which would push it off the screen.
std::string help_of(const Command& command) {
  std::string text = fmt::format("{}\n{}\nExample:\n  {}\n\nOptions:\n", paragraph(command.summary),
                                 usage_of(command), command.example);
  for (const Option& option : options_of(command)) text += entry(option);
  if (command.takes_keys)
    text += "\nConfig keys, with [defaults]; --KEY=false turns a switch off:\n";
  for (const Option& option : key_options_of(command)) text += entry(option);
  return text;
}

std::string version_text() {
  return fmt::format("parorch {} (build {})\n", PARORCH_VERSION, build_id(own_program())) +
         "Back ends:\n" + back_end_entry("cuda", BackendKind::cuda) +
         back_end_entry("cpu", BackendKind::cpu) + entry("Built with:", PARORCH_BUILT_WITH, 13);
}

}  // namespace parorch
