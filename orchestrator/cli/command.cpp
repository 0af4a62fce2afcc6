#include "orchestrator/cli/command.hpp"

#include <cstdio>
#include <cstdlib>

#include "common/base/error.hpp"
#include "common/config/values.hpp"
#include "orchestrator/record/files.hpp"

namespace parorch {

std::string Arguments::text(const std::string& name, const std::string& usual) const {
  return has(name) ? options.at(name).back() : usual;
}

int Arguments::count(const std::string& name, int usual, int least) const {
  constexpr int kMost = 1'000'000;
  try {
    return has(name) ? static_cast<int>(read_integer(text(name), least, kMost)) : usual;
  } catch (const InputError& error) {
    throw InputError(name + " " + error.what());
  }
}

double Arguments::share(const std::string& name, double usual) const {
  if (!has(name)) return usual;
  const std::string typed = text(name);
  char* end = nullptr;
  const double percent = std::strtod(typed.c_str(), &end);
  const std::string_view unit = end;
  const bool clear =
      unit == "%" || unit == " %" || (unit.empty() && (percent >= 1 || percent == 0));
  if (end == typed.c_str() || !clear || !(percent >= 0 && percent < 1e9))
    throw InputError(name + " must be a percentage such as 5%, not \"" + typed + "\"");
  return percent / 100;
}

std::vector<std::string> Arguments::all(const std::string& name) const {
  return has(name) ? options.at(name) : std::vector<std::string>();
}

void print(const std::string& text) {
  const bool written =
      std::fwrite(text.data(), 1, text.size(), stdout) == text.size() && std::fflush(stdout) == 0;
  if (!written && errno != EPIPE)
    throw WriteError("standard output", {errno, std::generic_category()});
}

void print_result(const Arguments& arguments, const std::string& json, const std::string& text) {
  if (arguments.has("--json")) std::fputs(text.c_str(), stderr);
  print(arguments.has("--json") ? json : text);
}

}  // namespace parorch
