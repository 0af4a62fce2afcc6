// Runs of `parorch run` whose outcome is known, for the CPU's test program and the GPU's.
#pragma once

#include <functional>

#include "tests/support/harness.hpp"

namespace parorch::test {

struct Case {
  std::string name;
  Words arguments;
  /// Asserts on the record, and returns the figures to print beside the name.
  std::function<std::string(const Json& record)> check;
};

/// The four layouts of sweeps/full.json, and one rank.
inline const Words kMainLayouts = {"--ranks 1", "--ranks 4 --strategy zero0",
                                   "--ranks 4 --strategy zero3", "--tp 4", "--tp 2 --pp 2"};

/// Trains a folder of tests/data/reference as one of the cases in its expected.json, such as
/// "plain" or "clipped", and expects PyTorch's losses and gradient norms within the dtype's
/// tolerances.
Case reference_case(const std::string& model, const std::string& variant, const std::string& flags,
                    const std::string& dtype = "fp32");

/// The references beyond GPT-2's and Llama's own, and those of them that have a "lora" case.
inline const Words kFamilyReferences = {
    "qwen2-tiny",    "qwen2-sliding",   "qwen3-tiny",    "mistral-tiny",   "gemma2-tiny",
    "gemma3-tiny",   "phi3-tiny",       "phi3-longrope", "olmo2-tiny",     "olmo3-yarn",
    "gpt-neox-tiny", "gpt-neox-serial", "smollm3-tiny",  "granite-scaled", "llama-biases"};
inline const Words kLoraReferences = {"qwen2-tiny",   "qwen3-tiny",      "gpt2-lora",
                                      "llama-biases", "gpt-neox-serial", "phi3-longrope"};

/// The mixtures of experts; those of them that have the cases "router_loss" and "capacity", which
/// set the micro-batch to 2; and those that have "lora".
inline const Words kExpertReferences = {"mixtral-tiny",     "qwen2-moe-dense",  "qwen3-moe-tiny",
                                        "olmoe-tiny",       "deepseek-v3-tiny", "deepseek-v3-yarn",
                                        "deepseek-v3-idle", "gpt-oss-tiny",     "gpt-oss-clamped"};
inline const Words kRoutingReferences = {"qwen2-moe-dense", "deepseek-v3-yarn", "gpt-oss-clamped"};
inline const Words kExpertLoraReferences = {"qwen2-moe-dense", "deepseek-v3-idle"};

/// "clipped", except where two of a token's logits then lie 5e-8 apart, and rounding picks the
/// expert.
inline const char* untied_variant(const std::string& model) {
  return model == "olmoe-tiny" ? "plain" : "clipped";
}

/// GPT-2, Llama, a sliding window and a mixture of experts; and for each of them the keys of large
/// jobs, one at a time and then together.
inline const Words kLayoutKeyReferences = {"gpt2-tiny", "llama-tiny", "mistral-tiny",
                                           "mixtral-tiny"};
inline const Words kLayoutKeysAlone = {
    "--cp 2", "--ranks 4 --strategy zero3 --shard-ranks 2", "--ranks 1 --recompute selective",
    "--ranks 1 --recompute full --recompute-layers 2", "--pp 2 --pipeline-schedule zero-bubble"};
inline const Words kLayoutKeysCombined = {
    "--cp 2 --tp 2 --sequence-parallel --strategy zero1 --recompute selective",
    "--ranks 8 --cp 2 --pp 2 --strategy zero2 --shard-ranks 2 --pipeline-schedule zero-bubble "
    "--recompute full --recompute-layers 1 --micro-batch 2",
    "--ranks 8 --cp 2 --tp 2 --pp 2 --virtual-stages 2 --strategy zero3 --pipeline-schedule "
    "zero-bubble --recompute selective --micro-batch 4"};

/// Those keys with a window below a chunk, more ranks than heads, latent attention, sinks, a soft
/// cap, expert parallelism, LoRA and offload, in fp32.
std::vector<Case> layout_key_cases();

/// Dense layers and experts in fp8, under each kind of layout and recompute.
std::vector<Case> fp8_cases();

/// Plain offload and ZenFlow in fp32, on one rank and under each ZeRO stage on two.
std::vector<Case> offload_cases();

/// Every kind of fault, on the first and the last of 4 ranks, under ZeRO-3 and tp 2 pp 2.
std::vector<Case> fault_cases(int stall_timeout_s);

/// `at_once` at a time, with a line of output for each.
void run_cases(const std::vector<Case>& cases, const std::string& backend, std::size_t at_once);

}  // namespace parorch::test
