#include "orchestrator/sweep/formats.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <map>
#include <nlohmann/json.hpp>

#include "common/base/error.hpp"
#include "common/base/json_file.hpp"
#include "common/base/text_file.hpp"
#include "common/base/words.hpp"
#include "orchestrator/yaml/yaml_file.hpp"

namespace parorch {
namespace {

/// The first that is neither blank nor a comment after "#", without its indentation.
std::string_view first_statement(std::string_view text) {
  while (true) {
    text.remove_prefix(std::min(text.find_first_not_of(" \t\r\n"), text.size()));
    const std::string_view line = text.substr(0, text.find_first_of("\r\n"));
    if (!line.starts_with('#')) return line;
    text.remove_prefix(line.size());
  }
}

bool is_section_heading(std::string_view line) {
  const std::size_t name = line.find_first_not_of('[');
  return name > 0 && name != line.npos &&
         std::isalpha(static_cast<unsigned char>(line[name])) != 0 && line.find(']') != line.npos;
}

/// "JSON", "YAML", or another format's name.
std::string format_of(std::string_view text, const std::string& extension) {
  static const std::map<std::string, std::string> by_extension = {
      {".yaml", "YAML"}, {".yml", "YAML"},          {".toml", "TOML"},
      {".ini", "INI"},   {".cfg", "INI"},           {".conf", "INI"},
      {".py", "Python"}, {".sh", "a shell script"}, {".sbatch", "a shell script"}};
  const std::string_view line = first_statement(text);
  const auto named = by_extension.find(extension);
  const bool named_yaml = named != by_extension.end() && named->second == "YAML";
  if (line.empty() || line.starts_with('/')) return "JSON";
  if (line.starts_with('{')) return named_yaml ? "YAML" : "JSON";
  if (line.starts_with('<')) return "XML or HTML";
  const std::size_t mark = line.find_first_of(":=,;\t");
  const char separator = mark == line.npos ? ' ' : line[mark];
  if (separator == ':' && !line.starts_with('[')) return "YAML";
  if (line.starts_with("---") || line.starts_with('%')) return "YAML";
  if (named != by_extension.end() && !named_yaml) return named->second;
  if (text.starts_with("#!")) return "a script";
  if (is_section_heading(line) || separator == '=') return "TOML or INI";
  if (line.starts_with('[')) return "JSON";
  if (separator != ' ' || extension == ".csv") return "CSV, or another table";
  return named_yaml ? "YAML" : extension == ".json" ? "JSON" : "plain text";
}

}  // namespace

Json read_sweep_document(const std::filesystem::path& path) {
  const std::string text = read_text_file(path, kMostSettingsBytes);
  const std::string format = format_of(text, lower_case(path.extension().native()));
  if (format == "JSON") return parse_settings(text, path);
  if (format == "YAML") return yaml_as_json(text, path);
  throw InputError(
      fmt::format("{} is {}; a sweep is JSON or YAML, with defaults, matrix, include and exclude",
                  path.string(), format));
}

}  // namespace parorch
