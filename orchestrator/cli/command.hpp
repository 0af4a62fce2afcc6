// A subcommand as data. To add one, write a function that returns its Command, declare it below and
// list it in main.cpp; only parse.cpp pays for compiling CLI11.
#pragma once

#include <functional>
#include <map>
#include <string>
#include <vector>

#include "common/config/options.hpp"
#include "orchestrator/cli/key_topics.hpp"
#include "orchestrator/run/task.hpp"

namespace parorch {

struct Option {
  std::string name;  ///< "--out", "--dry-run,--dry_run", or "FILE" for a positional one.
  /// Empty for a switch. A positional's "..." takes one value or more, its "?" one or none, and
  /// "?..." any number.
  std::string placeholder;
  std::string help;
};

/// What was typed.
struct Arguments : Options {
  Json keys = Json::object();     ///< The config keys, normalized.
  std::vector<std::string> rest;  ///< See Command::rest.
};

/// What goes to Arguments::rest and is not an error.
enum class Rest : std::uint8_t { nothing, after_dashes, unknown };

/// Where a command's help departs from the table of keys. It hides those that do nothing there, and
/// the command itself refuses those that would mislead.
struct KeyHelp {
  std::vector<std::string> only;  ///< Empty for all.
  std::vector<KeyTopic> without_topics;
  std::vector<std::string> without;
  std::map<std::string, std::string> defaults;
  std::string note = "Each option below is also a key of sweep files.";
};

struct Example {
  std::string purpose;
  std::string line;
};

struct Command {
  std::string name;
  std::string summary;
  std::vector<Example> examples;
  std::string manual_page;      ///< In docs/.
  std::vector<Option> options;  ///< Beside --json, which every command has.
  bool takes_keys = false;
  /// Returns the exit code. InputError gives 2, Interrupted 128 + its signal, any other error 1.
  std::function<int(Session&, const Arguments&)> run;
  Rest rest = Rest::nothing;
  KeyHelp key_help;
  std::string operands;  ///< For the usage line, where they come out of `rest`.
  /// Another command's options among these words. They go to `rest` if a key of their name refuses
  /// their value.
  std::vector<Option> (*passes_on)(const std::vector<std::string>& words) = nullptr;
  /// Its --ranks may also be a list or a word, which it then reads itself, as an option.
  bool lists_ranks = false;
  std::string heading;  ///< That it stands under in the list of commands.
};

/// Parses the command line and runs the command that it names.
int dispatch(const std::vector<Command>& commands, std::vector<std::string> words);

/// To standard output. After a failure the command still writes its files, and then exits with 1.
void print(const std::string& text);

/// With --json, `json` goes to standard output and `text` to standard error; else `text` alone, to
/// standard output.
void print_result(const Arguments& arguments, const std::string& json, const std::string& text);

Command run_command();
Command exec_command();
Command finetune_command();
Command fetch_command();
Command sweep_command();
Command submit_command();
Command status_command();
Command merge_command();
Command report_command();
Command accept_command();
Command verify_command();
Command plan_command();
Command explain_command();
Command tune_command();
Command probe_command();
Command comm_command();
Command compare_command();
Command diagnose_command();
Command schema_command();

}  // namespace parorch
