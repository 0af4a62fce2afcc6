#include "common/model/foreign_keys.hpp"

#include <fmt/format.h>

#include <array>

#include "common/base/error.hpp"
#include "common/base/words.hpp"

namespace parorch {
namespace {

/// Each size, under the names that transformers' models and other code bases have for it.
constexpr std::array kSizeNames = {
    "hidden_size n_embd n_embed dim d_model model_dim embed_dim emb_dim embedding_dim width",
    "num_hidden_layers n_layer n_layers num_layers n_blocks num_blocks decoder_layers layers depth",
    "num_attention_heads n_head n_heads num_heads attention_heads decoder_attention_heads heads",
    "num_key_value_heads n_kv_heads n_kv_head num_kv_heads n_head_kv kv_heads num_query_groups "
    "n_query_groups multi_query_group_num",
    "head_dim d_head d_kv head_size kv_channels attention_head_dim",
    "intermediate_size n_inner ffn_dim ffn_hidden_size d_ff hidden_dim mlp_dim mlp_hidden_size "
    "mlp_width ffn_dim_multiplier",
    "vocab_size n_vocab n_words padded_vocab_size vocab",
    "num_experts num_local_experts n_routed_experts n_experts moe_num_experts",
    "num_experts_per_tok experts_per_token num_experts_per_token n_activated_experts moe_top_k",
    "moe_intermediate_size moe_inter_dim moe_ffn_hidden_size",
};

bool is_experts_key(const std::string& key) {
  const std::vector<std::string> words = split(key, '_');
  return std::ranges::any_of(words, [](const std::string& word) {
    return word == "expert" || word == "experts" || word == "moe";
  });
}

}  // namespace

void refuse_experts(const Family& family, const ConfigJson& config) {
  std::vector<std::string> found;
  for (const auto& [key, value] : config.json().items()) {
    const bool is_off = value.empty() || value == false || value == 0 || value == 1;
    const bool is_known = family.defaults.contains(key) || family.aliases.contains(key) ||
                          key.ends_with("experts_implementation");
    if (!is_off && !is_known && is_experts_key(key)) found.push_back(key + " " + value.dump());
  }
  if (found.empty()) return;
  if (!family.names.router.empty()) {
    throw InputError(fmt::format(
        "it has {}, which model_type \"{}\" ignores; correct the model_type, or the experts' keys",
        joined(found), family.model_type));
  }
  throw InputError(
      fmt::format("it has {}, but model_type \"{}\" has no experts; correct the model_type, or "
                  "remove the experts' keys",
                  joined(found), family.model_type));
}

std::vector<std::string> defaulted_sizes(const Family& family, const ConfigJson& config) {
  std::vector<std::string> defaulted;
  std::vector<std::string> misnamed;
  const auto is_given = [&](const std::string& key) { return config.has(key.c_str()); };
  for (const char* size : kSizeNames) {
    const std::vector<std::string> names = split(size, ' ');
    const auto own = std::ranges::find_if(
        names, [&](const std::string& key) { return family.defaults.contains(key); });
    if (own == names.end() || is_given(*own)) continue;
    if (const auto other = std::ranges::find_if(names, is_given); other != names.end())
      misnamed.push_back(fmt::format("{} to {}", *other, *own));
    const bool is_derived = family.defaults[*own].is_null() ||
                            (*own == "num_key_value_heads" && config.json().contains(*own));
    if (!is_derived) defaulted.push_back(*own + " " + family.defaults[*own].dump());
  }
  if (misnamed.empty()) return defaulted;
  throw InputError(fmt::format("it has sizes under names that model_type \"{}\" ignores; rename {}",
                               family.model_type, joined(misnamed)));
}

}  // namespace parorch
