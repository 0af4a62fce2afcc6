#include "common/data/safetensors.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <nlohmann/json.hpp>
#include <optional>

#include "common/base/error.hpp"
#include "common/base/json_file.hpp"
#include "common/base/numbers.hpp"

namespace parorch {
namespace {

constexpr std::size_t kPrefix = sizeof(std::uint64_t);
constexpr std::size_t kMostHeaderBytes = 100'000'000;

bool is_list_of_sizes(const Json& list) {
  return list.is_array() && std::all_of(list.begin(), list.end(), [](const Json& size) {
           return size.is_number_unsigned() && size.get<std::int64_t>() >= 0;
         });
}

/// The format has every byte of the data belong to one tensor.
std::optional<std::string> coverage_problem(const std::vector<StoredTensor>& tensors,
                                            std::string_view data) {
  std::vector<std::pair<std::size_t, std::size_t>> places;
  places.reserve(tensors.size());
  for (const StoredTensor& tensor : tensors)
    places.emplace_back(tensor.bytes.data() - data.data(), tensor.bytes.size());
  std::ranges::sort(places);
  std::size_t end = 0;
  for (const auto& [start, size] : places) {
    if (start != end)
      return fmt::format("has a damaged header: its tensors overlap or leave a gap at byte {}",
                         end);
    end += size;
  }
  if (end == data.size()) return std::nullopt;
  return fmt::format("has {} bytes after its last tensor", data.size() - end);
}

}  // namespace

std::vector<StoredTensor> read_safetensors(const MappedFile& file, std::string_view remedy) {
  const std::string_view bytes = file.bytes();
  const auto damaged = [&](const std::string& what) {
    return InputError(fmt::format("{} {}; {}", file.path(), what, remedy));
  };
  if (bytes.starts_with("version https://git-lfs")) {
    throw InputError(file.path() +
                     " is a Git LFS pointer, not the weights; run `git lfs pull` there");
  }
  if (bytes.size() < kPrefix || load<std::uint64_t>(bytes.data()) > bytes.size() - kPrefix) {
    throw damaged("is cut short or is not a safetensors file");
  }
  const std::string_view text = bytes.substr(kPrefix, load<std::uint64_t>(bytes.data()));
  const std::string_view data = bytes.substr(kPrefix + text.size());
  const auto parse_header = [&](std::string_view json) {
    try {
      if (json.size() > kMostHeaderBytes) throw InputError("it is larger than 100 MB");
      Json header = parse_strict_json(json);
      if (!header.is_object()) throw InputError("it is not a JSON object");
      return header;
    } catch (const InputError& error) {
      throw damaged(fmt::format("has a damaged header ({})", error.what()));
    }
  };
  std::vector<StoredTensor> tensors;
  try {
    const Json header = parse_header(text);
    for (const auto& item : header.items()) {
      if (item.key() == "__metadata__") continue;
      const Json& about = item.value();
      for (const char* name : {"shape", "data_offsets"}) {
        if (!is_list_of_sizes(about.at(name)))
          throw damaged(fmt::format("has a damaged header: {} has a bad {}", item.key(), name));
      }
      const auto begin = about.at("data_offsets").at(0).get<std::size_t>();
      const auto end = about.at("data_offsets").at(1).get<std::size_t>();
      if (begin > end || end > data.size()) {
        throw damaged(fmt::format("is cut short: {} ends at byte {} of the data, which has {}",
                                  item.key(), end, data.size()));
      }
      tensors.push_back({item.key(), about.at("dtype").get<std::string>(),
                         about.at("shape").get<std::vector<std::int64_t>>(),
                         data.substr(begin, end - begin)});
    }
  } catch (const Json::exception& error) {
    throw damaged(fmt::format("has a damaged header ({})", error.what()));
  }
  if (const auto problem = coverage_problem(tensors, data)) throw damaged(*problem);
  return tensors;
}

std::string safetensors_header(const std::vector<StoredTensor>& tensors) {
  // transformers refuses a file that does not name its framework.
  Json header = {{"__metadata__", {{"format", "pt"}}}};
  std::int64_t offset = 0;
  for (const StoredTensor& tensor : tensors) {
    std::int64_t bytes = tensor.type == "F32" ? 4 : 2;
    for (const std::int64_t length : tensor.shape) bytes *= length;
    if (tensor.bytes.data() != nullptr) bytes = std::ssize(tensor.bytes);
    header[tensor.name] = {{"dtype", tensor.type},
                           {"shape", tensor.shape},
                           {"data_offsets", {offset, offset + bytes}}};
    offset += bytes;
  }
  std::string text = header.dump();
  text.resize(round_up(std::ssize(text), kPrefix), ' ');
  const std::uint64_t length = text.size();
  return std::string(reinterpret_cast<const char*>(&length), kPrefix) + text;
}

}  // namespace parorch
