// Runs of `parorch finetune` on the reference models, for the CPU's test program and the GPU's.
#pragma once

#include "tests/support/harness.hpp"

namespace parorch::test {

/// The masked fine-tune of tests/data/finetune, with its tokens in a folder of its own.
struct Tuning : TempDir {
  explicit Tuning(const std::string& reference, const std::string& backend = "cpu");

  /// With --json, and --out in this folder.
  [[nodiscard]] Words command(const std::string& out, const std::string& flags) const;
  [[nodiscard]] Finished run(const std::string& out, const std::string& flags = "") const;
  /// The record of a run that must end ok.
  Json record(const std::string& out, const std::string& flags = "") const;  // NOLINT(*-nodiscard)

  /// All the fp32 weights that a run has saved.
  [[nodiscard]] std::vector<float> weights(const std::string& out) const;

  /// Expects PyTorch's losses, gradient norms and held-out losses.
  void check_against_pytorch(const std::string& flags, double tolerance) const;

  /// Kills a run under `before` midway, resumes it under `after`, and expects the weights of a run
  /// that was left alone: to within `tolerance` of how far they moved. Both take the `shared`
  /// flags.
  void check_resume(const std::string& shared, const std::string& before, const std::string& after,
                    double tolerance) const;

  std::string model;
  Words usual;
};

/// A one-axis .npy array of unsigned integers.
void write_npy(const std::string& path, const std::string& bytes, int item_bytes = 1);

}  // namespace parorch::test
