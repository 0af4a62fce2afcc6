// Phi-3 and 4: fused projections, LongRoPE, partial rotary, and a window in every layer or in none.
#include "common/model/decoder.hpp"

namespace parorch::families {
namespace {

ModelSpec read_phi3(const ConfigJson& config) {
  Json json = config.json();
  for (const char* section : {"rope_parameters", "rope_scaling"}) {
    for (const char* key : {"rope_type", "type"}) {
      // LongRoPE's earlier names.
      if (json[section].contains(key) &&
          (json[section][key] == "su" || json[section][key] == "yarn"))
        json[section][key] = "longrope";
    }
  }
  ModelSpec model = read_decoder(ConfigJson(json), {.partial_rotary = true});
  model.layer_pattern.front().attention.window = config.count("sliding_window", 0);
  return model;
}

}  // namespace

Family phi3() {
  ModuleNames names = kDecoderNames;
  names.query = names.key = names.value = "self_attn.qkv_proj";
  names.gate = names.up = "mlp.gate_up_proj";
  return {.model_type = "phi3",
          .title = "Phi-3",
          .architectures = {"Phi3ForCausalLM"},
          .defaults = decoder_defaults(R"({"vocab_size": 32064, "hidden_size": 3072,
              "intermediate_size": 8192, "max_position_embeddings": 4096,
              "original_max_position_embeddings": 4096, "rms_norm_eps": 1e-5,
              "pad_token_id": 32000})"),
          .read = read_phi3,
          .names = names,
          .presets =
              {
                  {"phi3-mini", R"({"sliding_window": 2047})"},
                  {"phi3-medium", R"({"num_hidden_layers": 40, "num_attention_heads": 40,
                  "num_key_value_heads": 10, "hidden_size": 5120, "intermediate_size": 17920,
                  "sliding_window": 2047})"},
                  {"phi4", R"({"num_hidden_layers": 40, "num_attention_heads": 40,
                  "num_key_value_heads": 10, "hidden_size": 5120, "intermediate_size": 17920,
                  "vocab_size": 100352, "max_position_embeddings": 16384,
                  "rope_theta": 250000, "pad_token_id": 100349})"},
              },
          .has_obsolete_code = true};
}

}  // namespace parorch::families
