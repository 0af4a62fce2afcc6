// GPT-NeoX and Pythia: LayerNorm, biases, partial rotary, and both branches side by side.
#include "common/model/decoder.hpp"

namespace parorch::families {
namespace {

ModelSpec read_gpt_neox(const ConfigJson& config) {
  // transformers reads its rotary settings under these names only.
  Json json = config.json();
  json["rope_theta"] = config.number("rotary_emb_base", 1e4);
  json["partial_rotary_factor"] = config.number("rotary_pct", 1);
  json.erase("pad_token_id");
  const int heads = config.count("num_attention_heads");
  config.require("num_key_value_heads", {heads});
  config.require("head_dim", {config.count("hidden_size") / heads});
  ModelSpec model = read_decoder(ConfigJson(json), {.partial_rotary = true});
  read_attention_bias(config, model);
  LayerSpec& layer = model.layer_pattern.front();
  model.final_norm = layer.norm = {NormKind::layer_norm, config.number("layer_norm_eps", 1e-5)};
  layer.feed_forward.gated = false;
  layer.feed_forward.up_bias = layer.feed_forward.down_bias = true;
  layer.parallel_residual = config.flag("use_parallel_residual", true);
  return model;
}

}  // namespace

Family gpt_neox() {
  return {.model_type = "gpt_neox",
          .title = "GPT-NeoX",
          .architectures = {"GPTNeoXForCausalLM"},
          .defaults = decoder_defaults(R"({"num_hidden_layers": 44, "num_attention_heads": 64,
              "hidden_size": 6144, "intermediate_size": 24576, "vocab_size": 50432,
              "hidden_act": "gelu", "attention_bias": true, "rotary_pct": 0.25})"),
          .read = read_gpt_neox,
          .names = {.prefix = "gpt_neox.",
                    .embedding = "embed_in",
                    .layers = "layers",
                    .attention_norm = "input_layernorm",
                    .query = "attention.query_key_value",
                    .key = "attention.query_key_value",
                    .value = "attention.query_key_value",
                    .attention_out = "attention.dense",
                    .mlp_norm = "post_attention_layernorm",
                    .up = "mlp.dense_h_to_4h",
                    .down = "mlp.dense_4h_to_h",
                    .final_norm = "final_layer_norm",
                    .head = "embed_out",
                    .interleaved_qkv = true},
          .presets = {
              {"pythia-70m", R"({"num_hidden_layers": 6, "num_attention_heads": 8,
                  "hidden_size": 512, "intermediate_size": 2048, "vocab_size": 50304})"},
              {"pythia-160m", R"({"num_hidden_layers": 12, "num_attention_heads": 12,
                  "hidden_size": 768, "intermediate_size": 3072, "vocab_size": 50304})"},
              {"pythia-410m", R"({"num_hidden_layers": 24, "num_attention_heads": 16,
                  "hidden_size": 1024, "intermediate_size": 4096, "vocab_size": 50304})"},
              {"pythia-1b", R"({"num_hidden_layers": 16, "num_attention_heads": 8,
                  "hidden_size": 2048, "intermediate_size": 8192, "vocab_size": 50304})"},
              {"pythia-1.4b", R"({"num_hidden_layers": 24, "num_attention_heads": 16,
                  "hidden_size": 2048, "intermediate_size": 8192, "vocab_size": 50304})"},
              {"pythia-2.8b", R"({"num_hidden_layers": 32, "num_attention_heads": 32,
                  "hidden_size": 2560, "intermediate_size": 10240, "vocab_size": 50304})"},
              {"pythia-6.9b", R"({"num_hidden_layers": 32, "num_attention_heads": 32,
                  "hidden_size": 4096, "intermediate_size": 16384, "vocab_size": 50432})"},
              {"pythia-12b", R"({"num_hidden_layers": 36, "num_attention_heads": 40,
                  "hidden_size": 5120, "intermediate_size": 20480, "vocab_size": 50688})"},
          }};
}

}  // namespace parorch::families
