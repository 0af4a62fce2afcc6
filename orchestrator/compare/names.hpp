// What the names in PyTorch's profiles give away. A name may be cut short, and then ends in "...".
#pragma once

#include "orchestrator/compare/profile.hpp"

namespace parorch::compare {

struct Meaning {
  Category category = Category::other_compute;
  bool recognised = false;  ///< Else it may be anything.
  /// Without boilerplate; for a collective, the same in every library and version.
  std::string name;
};

Meaning kernel_meaning(std::string_view name);
Meaning operator_meaning(std::string_view name);

/// "all-gather" for any spelling of it; empty if `name` holds no collective's.
std::string collective_in(std::string_view name);

/// Not to be taken for a label that a user gave to a stretch of code.
bool is_surely_kernel(std::string_view name);
bool is_surely_operator(std::string_view name);
/// One of PyTorch's own labels, such as "Optimizer.step#AdamW.step".
bool is_known_label(std::string_view name);
/// A call into CUDA or HIP, or the profiler's own work.
bool is_runtime_call(std::string_view name);
/// Whether an operator's total time is that of others, which it calls.
bool wraps_operators(std::string_view name);

bool is_step_label(std::string_view name);
bool is_optimizer_label(std::string_view name);
bool is_data_loader(std::string_view name);

inline constexpr const char* kPrecisionFact = "precision of matrix products";
inline constexpr const char* kGenerationFact = "GPU generation, by the kernels' names";

/// Adds the precision, the GPU's generation and NCCL's age, from kernels by their full names.
void add_kernel_evidence(Profile& profile, const std::map<std::string, double>& kernel_ms);

/// "Hopper".
std::string generation_name(const Generations& generations);

}  // namespace parorch::compare
