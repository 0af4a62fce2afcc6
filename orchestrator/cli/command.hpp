// A subcommand as data. To add one, write a function that returns its Command, declare it below and
// list it in main.cpp; only parse.cpp pays for compiling CLI11.
#pragma once

#include <functional>
#include <map>
#include <string>
#include <vector>

#include "orchestrator/run/task.hpp"

namespace parorch {

struct Option {
  std::string name;  ///< "--out", "--dry-run,--dry_run", or "FILE" for a positional one.
  /// Empty for a switch. A positional's "..." takes one value or more, and its "?" one or none.
  std::string placeholder;
  std::string help;
};

/// What was typed. Options go by their first name.
struct Arguments {
  std::map<std::string, std::vector<std::string>> options;
  Json keys = Json::object();     ///< The config keys, normalized.
  std::vector<std::string> rest;  ///< See Command::rest.

  /// Whether an option was given, and a switch not set to false.
  [[nodiscard]] bool has(const std::string& name) const { return options.contains(name); }
  /// The last value given.
  [[nodiscard]] std::string text(const std::string& name, const std::string& usual = "") const;
  /// Throws InputError if it is no whole number of at least `least`.
  [[nodiscard]] int count(const std::string& name, int usual, int least) const;
  /// Of 1, from "5%" or "5". Throws InputError, also for a bare "0.05", which may mean either.
  [[nodiscard]] double share(const std::string& name, double usual) const;
  [[nodiscard]] std::vector<std::string> all(const std::string& name) const;
};

/// What goes to Arguments::rest and is not an error.
enum class Rest : std::uint8_t { nothing, after_dashes, unknown };

struct Command {
  std::string name;
  std::string summary;
  std::string example;
  std::vector<Option> options;  ///< Beside --json, which every command has.
  bool takes_keys = false;
  /// Returns the exit code. InputError gives 2, Interrupted 128 + its signal, any other error 1.
  std::function<int(Session&, const Arguments&)> run;
  Rest rest = Rest::nothing;
};

/// Parses the command line and runs the command that it names.
int dispatch(const std::vector<Command>& commands, std::vector<std::string> words);

/// To standard output. Throws WriteError.
void print(const std::string& text);

/// With --json, `json` goes to standard output and `text` to standard error; else `text` alone, to
/// standard output.
void print_result(const Arguments& arguments, const std::string& json, const std::string& text);

Command run_command();
Command exec_command();
Command finetune_command();
Command sweep_command();
Command submit_command();
Command status_command();
Command merge_command();
Command report_command();
Command accept_command();
Command verify_command();
Command plan_command();
Command probe_command();
Command comm_command();
Command compare_command();
Command schema_command();

}  // namespace parorch
