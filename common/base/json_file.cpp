#include "common/base/json_file.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <nlohmann/json.hpp>
#include <unordered_map>

#include "common/base/error.hpp"
#include "common/base/loose_json.hpp"
#include "common/base/text_file.hpp"

namespace parorch {
namespace {

/// Builds the document. The library's own builders take a repeated key and any depth, and copying
/// or printing a deep document overflows the stack.
class Builder : public nlohmann::json_sax<Json> {
 public:
  Builder(Json& root, std::string_view text) : root_(root), text_(text) {}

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
    object.key_numbers.push_back(keys_++);
    object.members.emplace_back(std::move(name), nullptr);
    return true;
  }

  bool parse_error(std::size_t /*position*/, const std::string& /*token*/,
                   const Json::exception& error) override {
    const std::string_view text = error.what();
    constexpr std::size_t kLongest = 300;  // It quotes the token, which may be the whole file.
    throw InputError(std::string(text.substr(text.find("] ") + 2, kLongest)));
  }

 private:
  /// An ordered object copies its members as it grows, so they are gathered apart from it.
  struct Open {
    Json value;
    std::vector<std::pair<std::string, Json>> members;
    std::vector<std::size_t> key_numbers;  ///< Of each member, among all keys of the text.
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
    if (open_.size() == kMaxDepth) {
      throw InputError(fmt::format("it is nested too deeply at line {}: the most is {} levels",
                                   line_of_mark(text_, "[{", opened_), kMaxDepth));
    }
    ++opened_;
    open_.push_back({std::move(value)});
    return true;
  }

  void require_distinct_keys(const Open& object) const {
    constexpr std::size_t kFew = 64;
    const auto& members = object.members;
    std::unordered_map<std::string_view, std::size_t> places;
    for (std::size_t i = 0; i < members.size(); ++i) {
      const std::string& name = members[i].first;
      std::size_t first = members.size() > kFew ? places.try_emplace(name, i).first->second : 0;
      while (members[first].first != name) ++first;
      if (first == i) continue;
      throw InputError(fmt::format("\"{}\" is given twice, at line {} and line {}; keep one", name,
                                   line_of_mark(text_, ":", object.key_numbers[first]),
                                   line_of_mark(text_, ":", object.key_numbers[i])));
    }
  }

  bool close() {
    Open done = std::move(open_.back());
    open_.pop_back();
    if (done.value.is_object()) {
      require_distinct_keys(done);
      done.value = Json::object_t(std::make_move_iterator(done.members.begin()),
                                  std::make_move_iterator(done.members.end()));
    }
    return add(std::move(done.value));
  }

  Json& root_;
  std::string_view text_;
  std::size_t keys_ = 0;
  std::size_t opened_ = 0;
  std::vector<Open> open_;
};

Json parse_loosely(const std::string& text, const std::string& name, PythonNumbers numbers) {
  try {
    return parse_strict_json(text);
  } catch (const InputError&) {
    try {
      return parse_strict_json(plain_json(text, numbers));
    } catch (const InputError& error) {
      if (text.find_first_not_of(" \t\r\n") == std::string::npos)
        throw InputError(name + " is empty");
      const bool escapes = std::string_view(error.what()).find("backslash") != std::string::npos;
      throw InputError(fmt::format("{} is not valid JSON: {}{}", name, error.what(),
                                   escapes ? "; write a backslash twice" : ""));
    }
  }
}

}  // namespace

Json parse_json(const std::string& text, const std::string& name) {
  return parse_loosely(text, name, PythonNumbers::null);
}

Json parse_strict_json(std::string_view text) {
  // The library would take a NUL for the end, and drop what follows.
  if (const std::size_t nul = text.find('\0'); nul != text.npos) {
    throw InputError(fmt::format("line {} has a NUL character",
                                 1 + std::ranges::count(text.substr(0, nul), '\n')));
  }
  Json root;
  Builder builder(root, text);
  Json::sax_parse(text, &builder);
  return root;
}

Json read_json_file(const std::filesystem::path& path) {
  return parse_json(read_text_file(path, 4'000'000'000), path);
}

Json read_settings_file(const std::filesystem::path& path) {
  return parse_settings(read_text_file(path, kMostSettingsBytes), path);
}

Json parse_settings(const std::string& text, const std::string& name) {
  return parse_loosely(text, name, PythonNumbers::strings);
}

}  // namespace parorch
