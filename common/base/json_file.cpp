#include "common/base/json_file.hpp"

#include <fmt/core.h>

#include <cerrno>
#include <fstream>
#include <nlohmann/json.hpp>
#include <sstream>

#include "common/base/error.hpp"

namespace parorch {
namespace {

/// Builds the document. The library's own builders take a repeated key and any depth, and copying
/// or printing a deep document overflows the stack.
class Builder : public nlohmann::json_sax<Json> {
 public:
  explicit Builder(Json& root) : root_(root) {}

  bool null() override { return add(nullptr); }
  bool boolean(bool value) override { return add(value); }
  bool number_integer(number_integer_t value) override { return add(value); }
  bool number_unsigned(number_unsigned_t value) override { return add(value); }
  bool number_float(number_float_t value, const string_t& /*text*/) override { return add(value); }
  bool string(string_t& value) override { return add(std::move(value)); }
  bool binary(binary_t& /*value*/) override { return false; }
  bool start_object(std::size_t /*size*/) override { return open(Json::object()); }
  bool start_array(std::size_t /*size*/) override { return open(Json::array()); }
  bool end_object() override { return close(); }
  bool end_array() override { return close(); }

  bool key(string_t& name) override {
    Open& object = open_.back();
    for (const auto& member : object.members) {
      if (member.first == name) throw InputError(fmt::format("\"{}\" is given twice", name));
    }
    object.members.emplace_back(std::move(name), nullptr);
    return true;
  }

  bool parse_error(std::size_t /*position*/, const std::string& /*token*/,
                   const Json::exception& error) override {
    const std::string_view text = error.what();
    throw InputError(std::string(text.substr(text.find("] ") + 2)));
  }

 private:
  /// An ordered object copies its members as it grows, so they are gathered apart from it.
  struct Open {
    Json value;
    std::vector<std::pair<std::string, Json>> members;
  };

  bool add(Json value) {
    if (open_.empty()) {
      root_ = std::move(value);
    } else if (open_.back().value.is_array()) {
      open_.back().value.push_back(std::move(value));
    } else {
      open_.back().members.back().second = std::move(value);
    }
    return true;
  }

  bool open(Json value) {
    constexpr std::size_t kMaxDepth = 64;
    if (open_.size() == kMaxDepth) throw InputError("it is nested too deeply");
    open_.push_back({std::move(value), {}});
    return true;
  }

  bool close() {
    Open done = std::move(open_.back());
    open_.pop_back();
    if (done.value.is_object()) {
      done.value = Json::object_t(std::make_move_iterator(done.members.begin()),
                                  std::make_move_iterator(done.members.end()));
    }
    return add(std::move(done.value));
  }

  Json& root_;
  std::vector<Open> open_;
};

Json parse(const std::string& text) {
  Json root;
  Builder builder(root);
  Json::sax_parse(text, &builder, Json::input_format_t::json, true, true);
  return root;
}

}  // namespace

std::string without_python_numbers(std::string text, PythonNumbers as) {
  bool in_string = false;
  for (std::size_t i = 0; i < text.size(); ++i) {
    if (text[i] == '"') in_string = !in_string;
    if (in_string) {
      if (text[i] == '\\') ++i;
      continue;
    }
    for (const std::string_view word : {"NaN", "Infinity", "-Infinity"}) {
      if (text[i] == word[0] && text.compare(i, word.size(), word) == 0) {
        const std::string json = as == PythonNumbers::null ? "null" : fmt::format("\"{}\"", word);
        text.replace(i, word.size(), json);
        i += json.size() - 1;
        break;
      }
    }
  }
  return text;
}

Json read_json_file(const std::filesystem::path& path) {
  std::error_code ignored;
  if (std::filesystem::is_directory(path, ignored)) {
    throw InputError(fmt::format("{} is a folder; name a JSON file", path.string()));
  }
  const std::ifstream file(path, std::ios::binary);
  if (!file) {
    throw InputError(
        fmt::format("cannot read {}: {}", path.string(), std::generic_category().message(errno)));
  }
  std::ostringstream stream;
  stream << file.rdbuf();
  const std::string text = std::move(stream).str();
  if (text.starts_with("\xff\xfe") || text.starts_with("\xfe\xff")) {
    throw InputError(fmt::format("{} is UTF-16; save it as UTF-8", path.string()));
  }
  try {
    return parse(text);
  } catch (const InputError&) {
    try {
      return parse(without_python_numbers(text, PythonNumbers::null));
    } catch (const InputError& error) {
      throw InputError(fmt::format("{} is not valid JSON: {}", path.string(), error.what()));
    }
  }
}

}  // namespace parorch
