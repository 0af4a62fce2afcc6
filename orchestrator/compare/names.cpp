#include "orchestrator/compare/names.hpp"

#include <algorithm>
#include <cctype>

#include "common/base/parse_number.hpp"
#include "common/base/words.hpp"

namespace parorch::compare {
namespace {

using Words = std::initializer_list<std::string_view>;
constexpr auto kNowhere = std::string_view::npos;

bool has(std::string_view text, Words words) {
  return std::ranges::any_of(words, [&](auto word) { return text.find(word) != kNowhere; });
}

bool starts(std::string_view text, Words words) {
  return std::ranges::any_of(words, [&](auto word) { return text.starts_with(word); });
}

bool is_one_of(std::string_view text, Words words) { return std::ranges::count(words, text) > 0; }

/// "aten::_foo_" is "foo".
std::string_view bare_operator(std::string_view name) {
  if (name.starts_with("aten::")) name.remove_prefix(6);
  while (name.starts_with('_')) name.remove_prefix(1);
  while (name.ends_with('_')) name.remove_suffix(1);
  return name;
}

std::string without(std::string_view full, Words noise) {
  std::string name;
  while (!full.empty()) {
    const auto* word = std::ranges::find_if(noise, [&](auto w) { return full.starts_with(w); });
    if (word == noise.end()) name += full.front();
    full.remove_prefix(word == noise.end() ? 1 : word->size());
  }
  return name;
}

std::string without_boilerplate(std::string_view name) {
  return without(name, {"void ", "at::native::", "(anonymous namespace)::", "c10::", "std::"});
}

/// In lower case, without the libraries and types whose names sound like matmuls.
std::string telling_part(std::string_view name) {
  return without(lower_case(name),
                 {"fbgemm", "hadamard", "cutlass::bfloat16_t", "cutlass::half_t"});
}

Meaning communication(std::string_view name) {
  const std::string collective = collective_in(name.substr(0, name.find('(')));
  return {Category::communication, true,
          collective.empty() ? without_boilerplate(name.substr(0, name.find('('))) : collective};
}

bool is_attention(std::string_view lower) {
  return has(lower, {"attention", "attn", "flash_fwd", "flash_bwd", "flash::", "fmha", "sdpa",
                     "scaled_dot_product", "flashinfer::batch"});
}

std::optional<Category> kernel_category(std::string_view lower) {
  if (starts(lower, {"memcpy", "memset", "[cuda mem", "[memory]"})) return Category::copy;
  // Inductor names these after all the operators around them, matmuls too.
  if (starts(lower, {"triton_poi", "triton_red", "triton_per"})) return Category::other_compute;
  if (has(lower, {"adam", "fusedoptimizer", "multi_tensor", "sgd", "triton_for", "lambstage"}))
    return Category::optimizer;
  if (has(lower, {"copy_kernel", "catarraybatchedcopy", "copybuffer", "fillbuffer"}))
    return Category::copy;
  if (has(lower, {"elementwise", "at::native::reduce_kernel"})) return Category::other_compute;
  if (is_attention(lower)) return Category::attention;
  if (has(lower, {"gemm",
                  "gemv",
                  "nvjet",
                  "xmma",
                  "cijk_",
                  "matmul",
                  "cutlass",
                  "splitkreduce",
                  "cublas",
                  "triton_tem",
                  "triton_mm",
                  "scudnn",
                  "884cudnn",
                  "1688cudnn",
                  "16816cudnn",
                  "convolve",
                  "conv2d",
                  "conv_depthwise",
                  "winograd",
                  "wgrad",
                  "dgrad",
                  "fprop",
                  "marlin",
                  "fused_moe",
                  "bmm",
                  "grouped_mm",
                  "scaled_mm",
                  "wvsplitk",
                  "miopensp3asmconv"}))
    return Category::matmul;
  if (has(lower, {"at::native", "at_cuda_detail", "cub::", "softmax", "norm", "cudnn::bn_"}))
    return Category::other_compute;
  return std::nullopt;
}

std::string_view nvjet_precision(std::string_view lower) {
  // The three letters before the tile's size are the types of input, sum and output.
  lower.remove_prefix(std::min(lower.size(), std::string_view("nvjet_").size()));
  if (lower.starts_with("sm")) lower.remove_prefix(std::min(lower.find('_') + 1, lower.size()));
  switch (lower.empty() ? ' ' : lower.front()) {
    case 't':
      return "bf16";
    case 'h':
      return "fp16";
    case 's':
      return "tf32";
    case 'q':
    case 'r':
      return "fp8";
    default:
      return "";
  }
}

/// ROCm's Tensile has the types after the layouts, the inputs' first: Cijk_Ailk_Bljk_BBS_BH, and in
/// later releases Cijk_Ailk_Bljk_B_BS_BH.
std::string_view tensile_precision(std::string_view lower) {
  lower.remove_prefix(lower.find("cijk_"));
  for (int word = 0; word < 3; ++word) {
    if (!has(lower, {"_"})) return "";
    lower.remove_prefix(lower.find('_') + 1);
  }
  constexpr std::array<std::pair<std::string_view, std::string_view>, 12> kTypes = {
      {{"f4", "fp4"},
       {"f8", "fp8"},
       {"b8", "fp8"},
       {"i8", "int8"},
       {"4xi8", "int8"},
       {"b", "bf16"},
       {"h", "fp16"},
       {"s_mx", "tf32"},
       {"smx", "tf32"},
       {"x", "tf32"},
       {"s", "fp32"},
       {"d", "fp64"}}};
  for (const auto& [letters, type] : kTypes) {
    if (lower.starts_with(letters)) return type;
  }
  return "";
}

/// Of a matmul's inputs. Names also give the type of the sum, so narrow types come first.
std::string_view precision_in(std::string_view lower) {
  if (lower.starts_with("nvjet_")) return nvjet_precision(lower);
  if (has(lower, {"cijk_"})) return tensile_precision(lower);
  if (has(lower, {"e2m1", "fp4"})) return "fp4";
  if (has(lower, {"e4m3", "e5m2", "fp8"})) return "fp8";
  if (has(lower, {"i8i8", "int8", "_s8_", "i8816", "i16832"})) return "int8";
  if (has(lower, {"bf16", "bfloat16"})) return "bf16";
  if (has(lower, {"f16", "fp16", "half", "hgemm", "h884", "h1688", "h16816"})) return "fp16";
  if (has(lower, {"tf32", "tensorop_s1688"})) return "tf32";
  if (has(lower, {"dgemm", "f64", "d884", "double"})) return "fp64";
  if (has(lower, {"sgemm", "f32f32", "scudnn", "<float"})) return "fp32";
  return "";
}

constexpr int kAmd = 1000;

/// A GPU runs the kernels of older ones wherever its libraries have no better, so most names only
/// say how old it is at most.
Generations generations_in(std::string_view lower) {
  if (has(lower, {"cijk_"})) return {kAmd, kAmd};
  if (lower.starts_with("maxwell_")) return {50, 62};
  if (lower.starts_with("volta_")) return {70, 75};
  if (lower.starts_with("turing_")) return {75, 75};
  if (lower.starts_with("ampere_")) return {80, 89};
  Generations found{.least = lower.starts_with("nvjet_") ? 90 : 0, .most = kAmd - 1};
  for (const std::string_view tag : {"sm", "cutlass_"}) {
    for (std::size_t at = lower.find(tag); at != kNowhere; at = lower.find(tag, at + 1)) {
      if (at > 0 && std::isalpha(static_cast<unsigned char>(lower[at - 1])) != 0) continue;
      const int number = leading_number(std::string_view(lower).substr(at + tag.size()), 0);
      if (number >= 50 && number < 200) found.least = std::max(found.least, number);
    }
  }
  if (found.least == 0) return {};
  const bool own_to_one =
      found.least >= 90 ? has(lower, {"sm"}) : has(lower, {"xmma_gemm"}) && has(lower, {"f16"});
  if (own_to_one) found.most = found.least / 10 * 10 + 9;
  return found;
}

void add_commonest(Profile& profile, Fact fact, const std::map<std::string_view, double>& ms) {
  if (ms.empty()) return;
  fact.value = std::ranges::max_element(ms, {}, [](auto& item) { return item.second; })->first;
  profile.facts.push_back(std::move(fact));
}

}  // namespace

std::string collective_in(std::string_view name) {
  std::string letters = lower_case(name);
  std::erase_if(letters, [](char letter) { return letter == '_' || letter == '-'; });
  constexpr std::array<std::pair<std::string_view, const char*>, 15> kSpellings = {
      {{"allgather", "all-gather"},
       {"reducescatter", "reduce-scatter"},
       {"allreduce", "all-reduce"},
       {"crossdevicereduce", "all-reduce"},
       {"alltoall", "all-to-all"},
       {"broadcast", "broadcast"},
       {"sendrecv", "send-receive"},
       {"send", "send"},
       {"recv", "receive"},
       {"barrier", "barrier"},
       {"reduce", "reduce"},
       {"gather", "gather"},
       {"scatter", "scatter"},
       {"dispatch", "dispatch"},
       {"combine", "combine"}}};
  for (const auto& [spelling, collective] : kSpellings) {
    if (letters.find(spelling) != kNowhere) return collective;
  }
  return "";
}

Meaning kernel_meaning(std::string_view name) {
  const std::string lower = lower_case(name);
  if (!lower.starts_with("triton_") &&
      has(lower,
          {"nccl",        "rccl",           "nvshmem",     "deep_ep",    "cross_device_reduce",
           "allreduce",   "all_reduce",     "allgather",   "all_gather", "reduce_scatter",
           "userbuffers", "dpsk::ep::",     "4dpsk2ep",    "deepep",     "hybrid_ep",
           "internode::", "internode_ll::", "intranode::", "msccl",      "reducescatter",
           "alltoall",    "all_to_all",     "moea2a"}))
    return communication(name);
  const std::optional<Category> category = kernel_category(telling_part(name));
  return {category.value_or(Category::other_compute), category.has_value(),
          without_boilerplate(name)};
}

Meaning operator_meaning(std::string_view name) {
  const std::string lower = telling_part(name);
  if (starts(lower, {"nccl:", "gloo:", "mpi:", "xccl:", "c10d::", "_c10d_functional::"}) ||
      lower == "record_param_comms")
    return communication(name);
  const auto as = [&](Category category) { return Meaning{category, true, std::string(name)}; };
  if (is_data_loader(name)) return as(Category::idle);
  const std::string_view bare = bare_operator(lower);
  if (starts(lower, {"autograd::", "triton_poi", "triton_red", "triton_per"}))
    return as(Category::other_compute);
  if (is_optimizer_label(name) || starts(bare, {"foreach_", "fused_sgd"}) || has(bare, {"adam"}))
    return as(bare == "foreach_copy" ? Category::copy : Category::optimizer);
  if (is_attention(bare)) return as(Category::attention);
  if (is_one_of(bare, {"mm", "addmm", "bmm", "baddbmm", "addbmm", "mv", "addmv", "dot", "matmul",
                       "linear", "einsum", "scaled_mm", "int_mm", "grouped_mm", "addmm_activation",
                       "mkldnn_linear", "cudnn_rnn", "cudnn_rnn_backward"}) ||
      has(bare, {"convolution", "conv1d", "conv2d", "conv3d", "conv_", "gemm", "triton_tem"}))
    return as(Category::matmul);
  if (is_one_of(bare, {"copy", "to", "to_copy", "clone", "contiguous", "cat", "pin_memory",
                       "local_scalar_dense"}))
    return as(Category::copy);
  return {Category::other_compute, lower.starts_with("aten::"), std::string(name)};
}

bool is_surely_kernel(std::string_view name) {
  const std::string lower = lower_case(name);
  return has(lower, {"kernel", "<", "gemm"}) || generations_in(lower).least > 0 ||
         starts(lower, {"void ", "triton_", "memcpy", "memset", "cudnn", "_zn", "bmm_",
                        "dpsk::", "deep_ep::"});
}

bool is_surely_operator(std::string_view name) {
  if (starts(name, {"aten::", "autograd::", "torch::autograd::", "nccl:", "gloo:"})) return true;
  return !is_surely_kernel(name) && !has(name, {"("}) &&
         has(name, {"::", "Backward", "record_param_comms", "CompiledFunction"});
}

bool is_known_label(std::string_view name) {
  return is_step_label(name) || is_data_loader(name) ||
         starts(name,
                {"Optimizer.", "DistributedDataParallel", "FullyShardedDataParallel",
                 "DataParallel", "FSDP::", "Torch-Compiled Region", "##", "[pl]", "nn.Module"});
}

bool is_runtime_call(std::string_view name) {
  for (const std::string_view prefix : {"cuda", "cu", "hip"}) {
    if (name.size() > prefix.size() && name.starts_with(prefix) &&
        std::isupper(static_cast<unsigned char>(name[prefix.size()])) != 0)
      return true;
  }
  return is_one_of(name, {"Activity Buffer Request", "Command Buffer Full", "Buffer Flush",
                          "Runtime Triggered Module Loading", "Lazy Function Loading",
                          "Unrecognized", "Instrumentation", "Resource", "Context Sync",
                          "Stream Sync", "Event Sync", "Stream Wait Event", "[memory]"});
}

bool wraps_operators(std::string_view name) {
  if (name == "record_param_comms" || starts(name, {"nccl:", "gloo:"})) return false;
  const std::string_view bare = bare_operator(name);
  const bool plain = std::ranges::all_of(bare, [](unsigned char letter) {
    return std::islower(letter) != 0 || std::isdigit(letter) != 0 || letter == '_';
  });
  return !plain || starts(bare, {"scaled_dot_product", "batch_norm", "cross_entropy"}) ||
         is_one_of(name, {"aten::softmax", "aten::log_softmax", "softmax", "log_softmax"}) ||
         is_one_of(bare, {"linear",
                          "matmul",
                          "einsum",
                          "conv1d",
                          "conv2d",
                          "conv3d",
                          "convolution",
                          "to",
                          "to_copy",
                          "clone",
                          "contiguous",
                          "reshape",
                          "layer_norm",
                          "group_norm",
                          "dropout",
                          "embedding",
                          "embedding_backward",
                          "nll_loss",
                          "nll_loss_nd",
                          "max_pool2d",
                          "zeros",
                          "zeros_like",
                          "ones",
                          "ones_like",
                          "zero",
                          "item",
                          "relu",
                          "forward",
                          "backward"});
}

bool is_step_label(std::string_view name) { return name.starts_with("ProfilerStep"); }

bool is_optimizer_label(std::string_view name) { return name.starts_with("Optimizer.step"); }

bool is_data_loader(std::string_view name) { return has(name, {"DataLoader", "dataloader"}); }

void add_kernel_evidence(Profile& profile, const std::map<std::string, double>& kernel_ms) {
  std::map<std::string_view, double> precisions;
  std::map<std::string_view, double> reduced;
  std::map<std::string_view, double> nccl;
  std::map<std::string_view, double> uploads;
  Generations& known = profile.generations;
  for (const auto& [name, ms] : kernel_ms) {
    const std::string lower = lower_case(name);
    const Generations own = generations_in(lower);
    if (own.least > known.most) known.most = own.most;
    known.least = std::max(known.least, own.least);
    if (own.most >= known.least) known.most = std::min(known.most, own.most);

    if (kernel_category(telling_part(name)) == Category::matmul && !precision_in(lower).empty()) {
      precisions[precision_in(lower)] += ms;
      profile.typed_matmuls.insert(name);
    }
    if (lower.starts_with("memcpy htod") && has(lower, {"pageable", "pinned"}))
      uploads[has(lower, {"pinned"}) ? "pinned memory" : "pageable memory"] += ms;
    if (!starts(lower, {"nccldevkernel", "ncclkernel"})) continue;
    nccl[lower.starts_with("nccldev") ? "2.19 or later" : "before 2.19"] += ms;
    if (!has(lower, {"reduce"})) continue;
    if (has(lower, {"sum_f32", "sum_float"})) reduced["fp32"] += ms;
    if (has(lower, {"sum_bf16", "sum___nv_bf"})) reduced["bf16"] += ms;
    if (has(lower, {"sum_f16", "sum_half"})) reduced["fp16"] += ms;
  }
  add_commonest(profile, {Topic::precision, kPrecisionFact}, precisions);
  add_commonest(profile, {Topic::transport, "type of reductions"}, reduced);
  add_commonest(profile, {Topic::version, "NCCL, by its kernels' names"}, nccl);
  add_commonest(profile, {Topic::setting, "source of copies to the GPU"}, uploads);
}

std::string generation_name(const Generations& generations) {
  constexpr std::array<std::pair<int, const char*>, 7> kNames = {{{kAmd, "AMD"},
                                                                  {100, "Blackwell"},
                                                                  {90, "Hopper"},
                                                                  {89, "Ada"},
                                                                  {80, "Ampere"},
                                                                  {75, "Turing"},
                                                                  {70, "Volta"}}};
  for (const auto& [least, name] : kNames) {
    if (generations.least < least) continue;
    return std::string(name) + (generations.most == kAmd - 1 ? " or newer" : "");
  }
  return "Maxwell or Pascal";
}

}  // namespace parorch::compare
