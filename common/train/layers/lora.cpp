#include "common/train/layers/lora.hpp"

namespace parorch {

Lora::Lora(const LayerContext& context, Role role, int layer, std::int64_t inputs,
           std::int64_t outputs)
    : context_(context),
      role_(role),
      layer_(layer),
      inputs_(inputs),
      outputs_(outputs),
      a_(context.model.lora ? context.store.weight(role, layer, Adapter::a) : Tensor{}),
      ranks_(a_.count / inputs) {}

Tensor Lora::project_down(const Tensor& x, Stream stream) const {
  const std::int64_t tokens = x.count / inputs_;
  const Tensor down = context_.activation(tokens * ranks_);
  context_.builder.emit(op::Matmul{.a = x,
                                   .b = a_,
                                   .out = down,
                                   .m = tokens,
                                   .n = ranks_,
                                   .k = inputs_,
                                   .transpose_b = true},
                        stream);
  return down;
}

std::vector<op::CopyMatrix> Lora::block_copies(const Tensor& packed, const Tensor& diagonal,
                                               bool back) const {
  const LoraSpec& spec = *context_.model.lora;
  std::vector<op::CopyMatrix> copies;
  Submatrix own{packed, spec.rank};
  for (const TensorShard& b : context_.store.parameter(role_, layer_, Adapter::b)->shards) {
    const Submatrix block{diagonal, ranks_, b.first_a_row, b.first_output};
    const std::int64_t rows = b.count / spec.rank;
    copies.push_back(copy_matrix(back ? block : own, back ? own : block, rows, spec.rank));
    copies.back().scale = static_cast<float>(spec.scale());
    own.row += rows;
  }
  return copies;
}

Tensor Lora::block_diagonal() const {
  const Tensor packed = context_.store.weight(role_, layer_, Adapter::b);
  const Tensor diagonal = context_.activation(outputs_ * ranks_);
  if (packed.count < diagonal.count) context_.builder.emit(op::Zero{diagonal});
  for (const op::CopyMatrix& copy : block_copies(packed, diagonal, false))
    context_.builder.emit(copy);
  return diagonal;
}

void Lora::forward(const Tensor& x, const Tensor& addend, const Tensor& out) const {
  context_.builder.emit(op::Matmul{.a = project_down(x, Stream::main),
                                   .b = block_diagonal(),
                                   .addend = addend,
                                   .out = out,
                                   .m = x.count / inputs_,
                                   .n = outputs_,
                                   .k = ranks_,
                                   .transpose_b = true});
}

Tensor Lora::input_gradient(const Tensor& grad_out, const Tensor& addend,
                            const Tensor& grad_x) const {
  Builder& builder = context_.builder;
  const std::int64_t tokens = grad_x.count / inputs_;
  const Tensor grad_down = context_.activation(tokens * ranks_);
  builder.emit(op::Matmul{.a = grad_out,
                          .b = block_diagonal(),
                          .out = grad_down,
                          .m = tokens,
                          .n = ranks_,
                          .k = outputs_});
  builder.emit(op::Matmul{.a = grad_down,
                          .b = a_,
                          .addend = addend,
                          .out = grad_x,
                          .m = tokens,
                          .n = inputs_,
                          .k = ranks_});
  return grad_down;
}

void Lora::weight_gradients(const Tensor& x, const Tensor& grad_out,
                            const Tensor& grad_down) const {
  Builder& builder = context_.builder;
  const std::int64_t tokens = x.count / inputs_;
  context_.store.multiply_into_gradient(
      {.a = grad_down, .b = x, .m = ranks_, .n = inputs_, .k = tokens, .transpose_a = true}, role_,
      layer_, Adapter::a);

  const Tensor grad_diagonal = builder.temporary(DType::fp32, outputs_ * ranks_);
  builder.emit(op::Matmul{.a = grad_out,
                          .b = project_down(x, Stream::gradient),
                          .out = grad_diagonal,
                          .m = outputs_,
                          .n = ranks_,
                          .k = tokens,
                          .transpose_a = true},
               Stream::gradient);
  const Gradient grad_b = context_.store.gradient(role_, layer_, Adapter::b);
  for (op::CopyMatrix copy : block_copies(grad_b.tensor, grad_diagonal, true)) {
    copy.accumulate = grad_b.accumulate;
    builder.emit(copy, Stream::gradient);
  }
}

}  // namespace parorch
