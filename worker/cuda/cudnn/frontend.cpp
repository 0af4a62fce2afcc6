// The only file that includes cuDNN's frontend, which is slow to compile.
#include <cudnn_frontend.h>
#include <fmt/format.h>

#include <future>

#include "worker/cuda/cudnn/attention.hpp"
#include "worker/cuda/runtime/disk_cache.hpp"
#include "worker/cuda/runtime/handles.hpp"

namespace parorch::cuda {
namespace {

namespace fe = cudnn_frontend;
using Graph = fe::graph::Graph;
using GraphTensor = fe::graph::Tensor_attributes;
using Addresses = std::unordered_map<std::int64_t, void*>;

enum Operand : std::int64_t {
  kQ = 1,
  kK,
  kV,
  kOut,
  kLogSums,
  kGradOut,
  kGradQ,
  kGradK,
  kGradV,
  kQueryLengths,
  kKeyLengths
};

/// Before cuDNN 9.15.1 the backward pass of such a length needs a padding mask. The frontend would
/// add one itself, but it copies the lengths from a temporary, which a CUDA graph then reads freed.
bool needs_lengths(const op::AttentionShape& shape) { return shape.seq % 128 != 0; }

/// Gives an operand its size [batch, heads, seq, head_dim], and its strides in our packed rows.
GraphTensor& lay_out(GraphTensor& tensor, Operand operand, const op::AttentionShape& shape) {
  const std::int64_t seq = shape.seq;
  tensor.set_uid(operand);
  if (operand == kLogSums) {
    return tensor.set_dim({shape.batch, shape.heads, seq, 1})
        .set_stride({shape.heads * seq, seq, 1, 1})
        .set_data_type(fe::DataType_t::FLOAT);
  }
  if (operand >= kQueryLengths) {
    return tensor.set_dim({shape.batch, 1, 1, 1})
        .set_stride({1, 1, 1, 1})
        .set_data_type(fe::DataType_t::INT32);
  }
  const bool output = operand == kOut || operand == kGradOut;
  const bool per_query = output || operand == kQ || operand == kGradQ;
  const std::int64_t row = output      ? shape.out_columns()
                           : per_query ? shape.qkv_columns()
                                       : shape.key_stride();
  const int dim =
      output || operand == kV || operand == kGradV ? shape.value_size() : shape.head_dim;
  return tensor.set_dim({shape.batch, per_query ? shape.heads : shape.kv_heads, seq, dim})
      .set_stride({seq * row, dim, row, 1});
}

void describe_pass(Graph& graph, const op::AttentionShape& shape, bool backward) {
  graph.set_io_data_type(fe::DataType_t::BFLOAT16)
      .set_intermediate_data_type(fe::DataType_t::FLOAT)
      .set_compute_data_type(fe::DataType_t::FLOAT);
  const auto input = [&](Operand operand) {
    GraphTensor tensor;
    return graph.tensor(lay_out(tensor.set_name(std::to_string(operand)), operand, shape));
  };
  const auto output = [&](const std::shared_ptr<GraphTensor>& tensor, Operand operand) {
    lay_out(*tensor, operand, shape).set_output(true);
  };
  const float scale = shape.score_scale();
  if (backward) {
    auto attributes = fe::graph::SDPA_backward_attributes()
                          .set_causal_mask(!shape.earlier_keys)
                          .set_attn_scale(scale);
    if (shape.window > 0) attributes.set_diagonal_band_left_bound(shape.window - shape.lead());
    if (needs_lengths(shape)) {
      attributes.set_padding_mask(true)
          .set_seq_len_q(input(kQueryLengths))
          .set_seq_len_kv(input(kKeyLengths));
    }
    const auto grads = graph.sdpa_backward(input(kQ), input(kK), input(kV), input(kOut),
                                           input(kGradOut), input(kLogSums), attributes);
    output(grads[0], kGradQ);
    output(grads[1], kGradK);
    output(grads[2], kGradV);
  } else {
    auto attributes = fe::graph::SDPA_attributes()
                          .set_generate_stats(true)
                          .set_causal_mask(!shape.earlier_keys)
                          .set_attn_scale(scale);
    if (shape.window > 0) attributes.set_diagonal_band_left_bound(shape.window - shape.lead());
    const auto results = graph.sdpa(input(kQ), input(kK), input(kV), attributes);
    output(results[0], kOut);
    output(results[1], kLogSums);
  }
}

class Pass {
 public:
  Pass(const op::AttentionShape& shape, bool backward, int device) {
    check(cudaSetDevice(device), "preparing attention");
    cudnnHandle_t handle = nullptr;
    if (const cudnnStatus_t status = cudnnCreate(&handle); status != CUDNN_STATUS_SUCCESS) {
      throw CudnnUnavailable(cudnnGetErrorString(status));
    }
    handle_.reset(handle);

    const DiskCache cache(fmt::format("{}, driver {}, cuDNN {} for CUDA {}, frontend {}",
                                      device_properties().name, driver_cuda(), cudnnGetVersion(),
                                      cudnnGetCudartVersion(), CUDNN_FRONTEND_VERSION));
    const std::string key =
        fmt::format("attention {} {}x{} heads {} {} of {} {} window {} scale {}{}",
                    backward ? "backward" : "forward", shape.batch, shape.seq, shape.heads,
                    shape.kv_heads, shape.head_dim, shape.value_dim, shape.window, shape.scale,
                    shape.earlier_keys ? " earlier keys" : "");
    if (const auto stored = cache.find(key)) {
      if (graph_->deserialize(handle, {stored->begin(), stored->end()}).is_good()) return;
      graph_ = std::make_unique<Graph>();
    }
    describe_pass(*graph_, shape, backward);
    if (auto error = graph_->build(handle, {fe::HeurMode_t::A}); error.is_bad()) {
      const std::string message = error.get_message();
      throw CudnnUnavailable(message.substr(0, message.find('\n')));
    }
    if (std::vector<std::uint8_t> bytes; graph_->serialize(bytes).is_good()) {
      cache.store(key, {bytes.begin(), bytes.end()});
    }
  }

  [[nodiscard]] std::int64_t workspace_bytes() const { return graph_->get_workspace_size(); }

  void run(Addresses addresses, void* workspace, cudaStream_t stream) const {
    cudnnSetStream(handle_.get(), stream);
    if (auto error = graph_->execute(handle_.get(), addresses, workspace); error.is_bad()) {
      throw std::runtime_error("cuDNN attention failed: " + error.get_message());
    }
  }

 private:
  Owned<cudnnHandle_t, cudnnDestroy> handle_;
  std::unique_ptr<Graph> graph_ = std::make_unique<Graph>();
};

/// Adds the addresses of queries, keys and values, as `first` and the two after it.
void add_packed(Addresses& addresses, Operand first, const Tensor& queries, const Tensor& keys,
                const op::AttentionShape& shape, const LaunchContext& context) {
  addresses[first] = context.at(queries);
  addresses[first + 1] = context.at(keys);
  addresses[first + 2] = context.at(keys.slice(shape.key_columns(), 0));
}

class Frontend final : public CudnnAttention {
 public:
  Frontend(Pass forward, Pass backward, const op::AttentionShape& shape, std::int64_t scratch_bytes)
      : forward_(std::move(forward)),
        backward_(std::move(backward)),
        scratch_serves_(backward_.workspace_bytes() <= scratch_bytes),
        extra_bytes_(std::max(forward_.workspace_bytes(),
                              scratch_serves_ ? 0 : backward_.workspace_bytes())),
        shape_(shape) {}

  void allocate() override {
    extra_ = allocate_device(extra_bytes_);
    if (!needs_lengths(shape_)) return;
    const std::vector<std::int32_t> lengths(shape_.batch, shape_.seq);
    const std::int64_t bytes = shape_.batch * size_of(DType::int32);
    lengths_ = allocate_device(bytes);
    check(cudaMemcpy(lengths_.get(), lengths.data(), bytes, cudaMemcpyHostToDevice),
          "preparing attention");
    check(cudaStreamSynchronize(nullptr), "preparing attention");
  }

  void run(const op::Attention& op, const LaunchContext& context) override {
    Addresses addresses{{kOut, context.at(op.out)}, {kLogSums, context.at(op.log_sums)}};
    add_packed(addresses, kQ, op.qkv, op.keys(), op.shape, context);
    forward_.run(std::move(addresses), extra_.get(), context.stream);
  }

  void run(const op::AttentionBackward& op, const LaunchContext& context) override {
    Addresses addresses{{kOut, context.at(op.out)},
                        {kLogSums, context.at(op.log_sums)},
                        {kGradOut, context.at(op.grad_out)}};
    add_packed(addresses, kQ, op.qkv, op.keys(), op.shape, context);
    add_packed(addresses, kGradQ, op.grad_qkv, op.grad_keys(), op.shape, context);
    if (lengths_) addresses[kQueryLengths] = addresses[kKeyLengths] = lengths_.get();
    backward_.run(std::move(addresses), scratch_serves_ ? context.at(op.scratch) : extra_.get(),
                  context.stream);
  }

  [[nodiscard]] std::int64_t extra_bytes() const override { return extra_bytes_; }

 private:
  Pass forward_, backward_;
  bool scratch_serves_;
  std::int64_t extra_bytes_;
  op::AttentionShape shape_;
  DeviceMemory extra_;
  DeviceMemory lengths_;
};

}  // namespace

std::unique_ptr<CudnnAttention> make_cudnn_attention(const op::AttentionShape& shape,
                                                     std::int64_t scratch_bytes) {
  int device = 0;
  check(cudaGetDevice(&device), "preparing attention");
  // Each pass is compiled at run time, on one core.
  auto backward = std::async(std::launch::async, [&] { return Pass(shape, true, device); });
  Pass forward(shape, false, device);
  return std::make_unique<Frontend>(std::move(forward), backward.get(), shape, scratch_bytes);
}

std::optional<std::string> cudnn_version() { return dotted_version(cudnnGetVersion()); }

}  // namespace parorch::cuda
