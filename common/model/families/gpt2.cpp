// GPT-2: LayerNorm, learned positions, biases everywhere, and GELU.
#include "common/model/family.hpp"

namespace parorch::families {
namespace {

ModelSpec read_gpt2(const ConfigJson& config) {
  config.require("scale_attn_weights", {true});
  config.require("scale_attn_by_inverse_layer_idx", {false});
  config.require("add_cross_attention", {false});
  ModelSpec model{.learned_positions = true, .scaled_residual_init = true};
  model.layers = config.count("n_layer");
  const int heads = config.count("n_head");
  config.require("num_key_value_heads", {heads});
  model.width = config.count("n_embd");
  require_multiple(model.width, "n_embd", heads, "n_head");
  const int mlp_width = config.count("n_inner", 4 * model.width);
  model.vocab = config.count("vocab_size");
  model.positions = config.count("n_positions");
  model.tied = config.flag("tie_word_embeddings", true);
  model.final_norm = {NormKind::layer_norm, config.number("layer_norm_epsilon", 1e-5)};
  model.layer_pattern = {{.norm = model.final_norm,
                          .attention = {.heads = heads,
                                        .kv_heads = heads,
                                        .head_dim = model.width / heads,
                                        .qkv_bias = true,
                                        .out_bias = true},
                          .feed_forward = {.width = mlp_width,
                                           .activation = config.activation("activation_function"),
                                           .up_bias = true,
                                           .down_bias = true}}};
  return model;
}

}  // namespace

Family gpt2() {
  return {.model_type = "gpt2",
          .title = "GPT-2",
          .architectures = {"GPT2LMHeadModel", "GPT2Model"},
          .defaults = Json::parse(R"({"n_layer": 12, "n_head": 12, "n_embd": 768, "n_inner": null,
              "vocab_size": 50257, "n_positions": 1024, "activation_function": "gelu_new"})"),
          .read = read_gpt2,
          .names = {.prefix = "transformer.",
                    .embedding = "wte",
                    .positions = "wpe",
                    .layers = "h",
                    .attention_norm = "ln_1",
                    .query = "attn.c_attn",
                    .key = "attn.c_attn",
                    .value = "attn.c_attn",
                    .attention_out = "attn.c_proj",
                    .mlp_norm = "ln_2",
                    .up = "mlp.c_fc",
                    .down = "mlp.c_proj",
                    .final_norm = "ln_f",
                    .transposed = true},
          .presets =
              {
                  {"tiny", R"({"n_layer": 8, "n_head": 8, "n_embd": 64, "n_positions": 32,
                           "vocab_size": 509})"},
                  {"125M", R"({"n_layer": 12, "n_head": 12, "n_embd": 768, "n_positions": 512})"},
                  {"1.3B", R"({"n_layer": 24, "n_head": 16, "n_embd": 2048, "n_positions": 512})"},
                  {"2.7B", R"({"n_layer": 32, "n_head": 32, "n_embd": 2560, "n_positions": 512})"},
                  {"6.7B", R"({"n_layer": 32, "n_head": 32, "n_embd": 4096, "n_positions": 512})"},
                  {"10B", R"({"n_layer": 32, "n_head": 40, "n_embd": 5120, "n_positions": 512})"},
              },
          .aliases = {{"num_hidden_layers", "n_layer"},
                      {"num_attention_heads", "n_head"},
                      {"hidden_size", "n_embd"},
                      {"max_position_embeddings", "n_positions"}},
          .reserved_presets = 6};
}

}  // namespace parorch::families
