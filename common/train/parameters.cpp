#include "common/train/parameters.hpp"

#include <cmath>

namespace parorch {
namespace {

/// Matrix products run at full speed on multiples of this.
constexpr std::int64_t kVocabRowMultiple = 128;

Parameter parameter_of(Role role, int layer, Region region, std::vector<Part> parts) {
  std::int64_t count = 0;
  for (const Part& part : parts) count += part.count;
  return {role, layer, region, std::move(parts), count};
}

/// Cuts whole tensors into this rank's blocks.
struct Cutter {
  Axis tensor;
  std::string prefix;
  bool transposed;
  float deviation;

  [[nodiscard]] Part vector(const std::string& name, std::int64_t size, float mean = 0) const {
    return {prefix + name, size, false, {}, size, mean, 0};
  }

  /// This rank's share of the rows `span` of a tensor; with one column, of a bias.
  [[nodiscard]] Part outputs(const std::string& name, std::int64_t rows, std::int64_t columns,
                             Range span) const {
    const std::int64_t own = span.size() / tensor.size;
    const Placement placement{columns, span.begin + tensor.index * own, 0, columns};
    const bool matrix = name.ends_with("weight");
    return {prefix + name, rows, transposed && matrix,  placement,
            own * columns, 0,    matrix ? deviation : 0};
  }

  [[nodiscard]] Part outputs(const std::string& name, std::int64_t rows,
                             std::int64_t columns) const {
    return outputs(name, rows, columns, {0, rows});
  }

  [[nodiscard]] Part inputs(const std::string& name, std::int64_t rows, std::int64_t columns,
                            float scale = 1) const {
    const std::int64_t own = columns / tensor.size;
    const Placement placement{columns, 0, tensor.index * own, own};
    return {prefix + name, rows, transposed, placement, rows * own, 0, deviation * scale};
  }
};

std::vector<Parameter> gpt2_block(const ModelSpec& model, Axis tensor, int layer) {
  const Cutter cut{tensor, "h." + std::to_string(layer) + ".", true,
                   static_cast<float>(model.init_std)};
  const std::int64_t width = model.width;
  const std::int64_t mlp = model.mlp_width;
  const auto residual_scale = static_cast<float>(1 / std::sqrt(2.0 * model.layers));
  const auto norm = [&](Role role, const std::string& name, const std::string& branch) {
    return parameter_of(role, layer, Region::replicated_vectors,
                        {cut.vector(name + ".weight", width, 1), cut.vector(name + ".bias", width),
                         cut.vector(branch + ".c_proj.bias", width)});
  };
  const auto thirds = [&](const std::string& name, std::int64_t columns) {
    std::vector<Part> parts;
    for (const std::int64_t first : {std::int64_t{0}, width, 2 * width}) {
      parts.push_back(cut.outputs(name, 3 * width, columns, {first, first + width}));
    }
    return parts;
  };
  const auto matrix = [&](Role role, std::vector<Part> parts) {
    return parameter_of(role, layer, Region::split_matrices, std::move(parts));
  };
  return {
      norm(Role::attention_norm, "ln_1", "attn"),
      norm(Role::mlp_norm, "ln_2", "mlp"),
      matrix(Role::qkv, thirds("attn.c_attn.weight", width)),
      matrix(Role::attention_out, {cut.inputs("attn.c_proj.weight", width, width, residual_scale)}),
      matrix(Role::mlp_in, {cut.outputs("mlp.c_fc.weight", mlp, width)}),
      matrix(Role::mlp_out, {cut.inputs("mlp.c_proj.weight", width, mlp, residual_scale)}),
      parameter_of(Role::qkv_bias, layer, Region::split_vectors, thirds("attn.c_attn.bias", 1)),
      parameter_of(Role::mlp_bias, layer, Region::split_vectors,
                   {cut.outputs("mlp.c_fc.bias", mlp, 1)}),
  };
}

std::vector<Parameter> llama_block(const ModelSpec& model, Axis tensor, int layer) {
  const Cutter cut{tensor, "layers." + std::to_string(layer) + ".", false,
                   static_cast<float>(model.init_std)};
  const std::int64_t width = model.width;
  const std::int64_t mlp = model.mlp_width;
  const std::int64_t queries = std::int64_t{model.heads} * model.head_dim;
  const std::int64_t keys = std::int64_t{model.kv_heads} * model.head_dim;
  const auto norm = [&](Role role, const std::string& name) {
    return parameter_of(role, layer, Region::replicated_vectors, {cut.vector(name, width, 1)});
  };
  const auto matrix = [&](Role role, std::vector<Part> parts) {
    return parameter_of(role, layer, Region::split_matrices, std::move(parts));
  };
  return {
      norm(Role::attention_norm, "input_layernorm.weight"),
      norm(Role::mlp_norm, "post_attention_layernorm.weight"),
      matrix(Role::qkv, {cut.outputs("self_attn.q_proj.weight", queries, width),
                         cut.outputs("self_attn.k_proj.weight", keys, width),
                         cut.outputs("self_attn.v_proj.weight", keys, width)}),
      matrix(Role::attention_out, {cut.inputs("self_attn.o_proj.weight", width, queries)}),
      matrix(Role::mlp_in, {cut.outputs("mlp.gate_proj.weight", mlp, width),
                            cut.outputs("mlp.up_proj.weight", mlp, width)}),
      matrix(Role::mlp_out, {cut.inputs("mlp.down_proj.weight", width, mlp)}),
  };
}

Part whole_rows(const ModelSpec& model, const std::string& name, std::int64_t rows, Range own) {
  const Placement placement{model.width, own.begin, 0, model.width};
  const auto deviation = static_cast<float>(model.init_std);
  return {name, rows, false, placement, own.size() * model.width, 0, deviation};
}

Parameter vocab_matrix(const ModelSpec& model, Axis tensor, Role role, const std::string& name) {
  const VocabShard shard = vocab_shard(model, tensor);
  const Part part = whole_rows(model, name, model.vocab, shard.ids);
  return {role, kNoLayer, Region::split_matrices, {part}, shard.rows * model.width};
}

}  // namespace

VocabShard vocab_shard(const ModelSpec& model, Axis tensor) {
  const std::int64_t rows = round_up(ceil_div(model.vocab, tensor.size), kVocabRowMultiple);
  const std::int64_t first = std::min<std::int64_t>(tensor.index * rows, model.vocab);
  return {{first, std::min<std::int64_t>(first + rows, model.vocab)}, rows};
}

std::vector<Parameter> block_parameters(const ModelSpec& model, Axis tensor, int layer) {
  return model.family == Family::gpt2 ? gpt2_block(model, tensor, layer)
                                      : llama_block(model, tensor, layer);
}

std::vector<Parameter> embedding_parameters(const ModelSpec& model, Axis tensor) {
  if (model.family == Family::llama) {
    return {vocab_matrix(model, tensor, Role::table, "embed_tokens.weight")};
  }
  return {parameter_of(Role::positions, kNoLayer, Region::replicated_matrices,
                       {whole_rows(model, "wpe.weight", model.positions, {0, model.positions})}),
          vocab_matrix(model, tensor, Role::table, "wte.weight")};
}

std::vector<Parameter> head_parameters(const ModelSpec& model, Axis tensor) {
  const Cutter cut{tensor, "", false, 0};
  const std::vector<Part> norm = model.family == Family::gpt2
                                     ? std::vector{cut.vector("ln_f.weight", model.width, 1),
                                                   cut.vector("ln_f.bias", model.width)}
                                     : std::vector{cut.vector("norm.weight", model.width, 1)};
  std::vector parameters = {
      parameter_of(Role::final_norm, kNoLayer, Region::replicated_vectors, norm)};
  if (!model.tied) parameters.push_back(vocab_matrix(model, tensor, Role::head, "lm_head.weight"));
  return parameters;
}

}  // namespace parorch
