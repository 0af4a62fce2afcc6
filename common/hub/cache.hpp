// The Hugging Face cache, in huggingface_hub's layout, so that transformers and parorch each find
// what the other has fetched. Nothing here reaches the network.
//   CACHE/models--OWNER--NAME/refs/main               the commit
//   CACHE/models--OWNER--NAME/snapshots/COMMIT/FILE   a link to blobs/ETAG
#pragma once

#include <array>
#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <vector>

namespace parorch {

inline constexpr const char* kConfigFile = "config.json";
inline constexpr const char* kWeightsFile = "model.safetensors";
inline constexpr const char* kWeightsIndexFile = "model.safetensors.index.json";
/// A model has some of these. The vocabularies are last, so that one of them shows that a download
/// has been through the settings.
inline constexpr std::array kTokenizerFiles = {"generation_config.json",
                                               "tokenizer_config.json",
                                               "special_tokens_map.json",
                                               "added_tokens.json",
                                               "chat_template.jinja",
                                               "chat_template.json",
                                               "merges.txt",
                                               "tokenizer.json",
                                               "tokenizer.model",
                                               "vocab.json"};

/// A multimodal model needs them to read images.
inline constexpr std::array kProcessorFiles = {"preprocessor_config.json", "processor_config.json"};

/// How much of a model is wanted. Each includes those before it.
enum class HubFiles : std::uint8_t { config, tokenizer, weights };
inline constexpr std::array kHubFilesNames = {"config", "tokenizer", "weights"};

/// OWNER/NAME by the Hub's rules, unless that is a path which exists or names a JSON file.
bool is_hub_id(const std::string& name);

/// Whether a name that came from elsewhere stays inside the folder that it is joined to.
bool stays_inside(const std::string& name);

/// The files that a safetensors index lists. Throws InputError, also for one outside its folder.
std::vector<std::string> shard_names(const std::filesystem::path& index);

/// Of the first of these variables that is set and not empty.
std::optional<std::string> first_variable(std::initializer_list<const char*> names);
/// Whether that value is one that huggingface_hub takes for true.
bool is_switched_on(std::initializer_list<const char*> names);

std::filesystem::path hub_token_file();

/// One model's part of the cache that the environment names.
class CachedModel {
 public:
  explicit CachedModel(const std::string& id);

  [[nodiscard]] const std::filesystem::path& cache() const { return cache_; }
  [[nodiscard]] std::filesystem::path ref() const;
  [[nodiscard]] std::filesystem::path snapshot(const std::string& commit) const;
  [[nodiscard]] std::filesystem::path blob(const std::string& etag) const;
  [[nodiscard]] std::filesystem::path lock(const std::string& etag) const;
  /// Empty files in it name what the commit is known to lack.
  [[nodiscard]] std::filesystem::path absent(const std::string& commit) const;

  /// Of the main branch when it was last fetched; empty if it never was.
  [[nodiscard]] std::string commit() const;

  /// The snapshot's folder, if it has these files. Throws InputError for a bad index.
  [[nodiscard]] std::optional<std::filesystem::path> find(HubFiles files) const;
  /// Likewise, whether or not a tokenizer is there.
  [[nodiscard]] std::optional<std::filesystem::path> find_weights() const;

 private:
  std::filesystem::path cache_;
  std::string folder_name_;
};

}  // namespace parorch
