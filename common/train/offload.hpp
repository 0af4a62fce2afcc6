// Keeps master weights and moments on the host. An update passes three streams: its gradient goes
// down, the host runs AdamW, and the new weight comes up.
#pragma once

#include <vector>

#include "common/config/config.hpp"
#include "common/program/builder.hpp"
#include "common/train/bucket.hpp"

namespace parorch {

/// The part of the optimizer that differs with `offload`. Ranges count from a shard's start.
class Offloader {
 public:
  Offloader(Builder& builder, const Config& config);
  virtual ~Offloader() = default;

  /// Allocates for the next bucket, and returns the elements whose update it takes over.
  virtual Range add(const Bucket& bucket, const Shard& shard, Range matrices) = 0;
  /// Says where the state of a slice of that bucket is.
  virtual void adopt(ParameterSlice& slice, Range elements) = 0;

  /// The bucket's gradient is the whole batch's.
  virtual void gradient_final(int bucket) = 0;
  /// `total_squares` is absent without clipping.
  virtual void update(int bucket, const Tensor& total_squares) = 0;
  /// After the last update.
  virtual void finish() = 0;

 protected:
  /// The host's side of some elements of a shard.
  struct HostPart {
    Range elements;
    Tensor working;  ///< The same elements on the device.
    op::HostAdamW whole;

    [[nodiscard]] op::HostAdamW update_of(Range some) const;
    void hold(ParameterSlice& slice, Range some) const;
  };

  /// Also has the program's `publish` send its weights up.
  HostPart allocate(const Shard& shard, Range elements, Range matrices, DType grad_type);
  /// For a buffer that is copied to or from the device.
  Tensor staging(DType type, std::int64_t count);
  /// Sends the step's schedule down, once.
  void download_schedule();

  [[nodiscard]] Builder& builder() const { return builder_; }
  [[nodiscard]] const Config& config() const { return config_; }

 private:
  Builder& builder_;
  const Config& config_;
  Tensor schedule_;
  bool schedule_sent_ = false;
};

/// The same results as on the device. Buckets travel in runs, so that the host starts soon after
/// the first gradient is there, and the last weight follows soon after the host has ended.
class PlainOffload final : public Offloader {
 public:
  using Offloader::Offloader;

  Range add(const Bucket& bucket, const Shard& shard, Range matrices) override;
  void adopt(ParameterSlice& slice, Range elements) override;
  void gradient_final(int bucket) override;
  void update(int bucket, const Tensor& total_squares) override;
  void finish() override;

 private:
  struct State {
    HostPart host;
    Tensor grad;
    std::vector<Range> runs;
  };

  void upload();

  std::vector<State> states_;
  std::vector<op::Copy> uploads_;  ///< Not yet emitted.
  Tensor total_squares_;
  int trailing_ = -1;
};

}  // namespace parorch
