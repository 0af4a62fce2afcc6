#include "orchestrator/yaml/yaml_file.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <nlohmann/json.hpp>

#include "common/base/error.hpp"
#include "common/base/text.hpp"

namespace parorch {
namespace {

[[noreturn]] void refuse_node(const std::string& file, const YAML::Node& node,
                              const std::string& why) {
  throw InputError(fmt::format("{}:{}: {}", file, node.Mark().line + 1, why));
}

/// An alias counts as all that it stands for, so a few lines may stand for more than any memory.
void require_within_limits(const std::string& file, const YAML::Node& node, int depth,
                           int& values) {
  constexpr int kDeepest = 64;
  constexpr int kMostValues = 100'000;
  constexpr std::size_t kLongest = 1000;
  const auto refuse = [&](const std::string& why) { refuse_node(file, node, why); };
  if (depth > kDeepest)
    refuse(fmt::format("it is nested too deeply: the most is {} levels", kDeepest));
  if (++values > kMostValues)
    refuse(fmt::format("with its aliases written out, the file has over {} values", kMostValues));
  if (node.size() > kLongest)
    refuse(fmt::format("this has {} entries, and the most is {}", node.size(), kLongest));
  if (node.IsScalar() && node.Scalar().size() > kLongest)
    refuse(fmt::format("this value is longer than {} characters", kLongest));
  for (const auto& item : node) {
    if (node.IsMap()) require_within_limits(file, item.first, depth + 1, values);
    require_within_limits(file, node.IsMap() ? item.second : YAML::Node(item), depth + 1, values);
  }
}

/// Of those that the library's messages do not name.
const char* likely_cause(const std::string& text) {
  if (text.find("```") != text.npos) return "; remove the Markdown fence around it";
  if (text.find("\n\t") != text.npos) return "; indent with spaces, not tabs";
  return text.find("\u00a0") != text.npos ? "; replace its no-break spaces with plain ones" : "";
}

Json json_of(const YAML::Node& node, const std::string& file);

Json object_of(const YAML::Node& node, const std::string& file) {
  Json object = Json::object();
  Json bases = Json::array();
  for (const auto& item : node) {
    if (!item.first.IsScalar()) refuse_node(file, item.first, "a key must be a word");
    const std::string& key = item.first.Scalar();
    Json value = json_of(item.second, file);
    if (object.contains(key))
      refuse_node(file, item.first, fmt::format("\"{}\" is given twice; keep one", key));
    if (key != "<<") {
      object[key] = std::move(value);
      continue;
    }
    for (const Json& base : value.is_array() ? value : Json::array({value})) {
      if (!base.is_object()) refuse_node(file, item.first, "<< must bring in keys");
      bases.push_back(base);
    }
  }
  for (const Json& base : bases) {
    for (const auto& member : base.items()) object.emplace(member.key(), Json(member.value()));
  }
  return object;
}

Json json_of(const YAML::Node& node, const std::string& file) {
  const std::string& tag = node.Tag();
  if (tag.size() > 1 && (!tag.starts_with("tag:yaml.org,2002:") || tag.find('/') != tag.npos))
    refuse_node(file, node,
                fmt::format("the tag {} is not supported; write the value itself", tag));
  if (node.IsMap()) return object_of(node, file);
  if (node.IsScalar()) return node.Scalar();
  Json list = node.IsSequence() ? Json::array() : Json();
  for (const YAML::Node& item : node) list.push_back(json_of(item, file));
  return list;
}

}  // namespace

YAML::Node parse_yaml(const std::string& text, const std::string& file) {
  if (std::ssize(text) > kMostYamlBytes) {
    throw InputError(
        fmt::format("{} is larger than {}, the most for YAML; split it, or write it as JSON", file,
                    format_bytes(kMostYamlBytes)));
  }
  std::string lines = text;  // The library knows no old Mac's line ends.
  if (lines.find('\n') == lines.npos) std::ranges::replace(lines, '\r', '\n');
  try {
    std::vector<YAML::Node> documents;
    for (const YAML::Node& document : YAML::LoadAll(lines)) {
      if (!document.IsNull()) documents.push_back(document);
    }
    if (documents.empty()) return {};
    if (documents.size() > 1)
      refuse_node(file, documents[1], "a second document starts here; give each a file");
    int values = 0;
    require_within_limits(file, documents.front(), 0, values);
    return documents.front();
  } catch (const YAML::Exception& error) {
    throw InputError(fmt::format("{}:{}: this is not valid YAML: {}{}", file, error.mark.line + 1,
                                 error.msg, likely_cause(lines)));
  }
}

Json yaml_as_json(const std::string& text, const std::string& file) {
  return json_of(parse_yaml(text, file), file);
}

}  // namespace parorch
