// fp8 as the GPU rounds it. It is slower than fp32 here, and serves to check a model or a layout.
#include "common/base/fp8.hpp"

#include <array>
#include <vector>

#include "worker/cpu/kernels/host.hpp"

namespace parorch::cpu {
namespace {

std::uint8_t* bytes_of(const Tensor& tensor, const Host& host) {
  return tensor ? static_cast<std::uint8_t*>(host.address(tensor)) : nullptr;
}

/// An operand's values. With `stored_rows` above 1, it was stored transposed with so many rows.
std::vector<float> widened(const Tensor& operand, const Tensor& scale, std::int64_t stored_rows,
                           const Host& host) {
  std::array<float, 256> table{};
  for (std::size_t code = 0; code < table.size(); ++code)
    table.at(code) = *host.floats(scale) * from_fp8(operand.type, static_cast<std::uint8_t>(code));
  const std::uint8_t* bytes = bytes_of(operand, host);
  const std::int64_t length = operand.count / stored_rows;
  std::vector<float> values(operand.count);
  for (std::int64_t i = 0; i < operand.count; ++i)
    values[i % length * stored_rows + i / length] = table.at(bytes[i]);
  return values;
}

template <class Matmul>
void run_widened(Matmul op, std::int64_t a_rows, std::int64_t b_rows, const Host& host) {
  std::vector<float> a = widened(op.a, op.scales.a, a_rows, host);
  std::vector<float> b = widened(op.b, op.scales.b, b_rows, host);
  op.a.type = op.b.type = DType::fp32;
  const Address address = [&](const Tensor& tensor) -> void* {
    return tensor == op.a ? a.data() : tensor == op.b ? b.data() : host.address(tensor);
  };
  run(op, Host{address, host.threads});
}

}  // namespace

void run(const op::Quantize& op, const Host& host) {
  const float* x = host.floats(op.x);
  const std::int64_t count = host.in_use(op.x, op.rows, op.columns);
  float amax = 0;
  for (std::int64_t i = 0; i < count; ++i) amax = std::max(amax, std::abs(x[i]));
  const float scale = fp8_scale(op.type(), amax);
  *host.floats(op.scale) = 1 / scale;
  std::uint8_t* out = bytes_of(op.out, host);
  std::uint8_t* transposed = bytes_of(op.transposed, host);
  const std::int64_t rows = op.x.count / op.columns;
  host.in_chunks(count, Host::kWorthWaking, count, [&](Range chunk) {
    for (std::int64_t i = chunk.begin; i < chunk.end; ++i) {
      const std::uint8_t byte = to_fp8(op.type(), scale * x[i]);
      if (out != nullptr) out[i] = byte;
      if (transposed != nullptr) transposed[i % op.columns * rows + i / op.columns] = byte;
    }
  });
}

void run_in_fp8(const op::Matmul& op, const Host& host) { run_widened(op, 1, 1, host); }

void run_in_fp8(const op::GroupedMatmul& op, const Host& host) {
  using Pass = op::GroupedMatmul::Pass;
  run_widened(op, op.pass == Pass::weight_gradient ? op.outputs : 1,
              op.pass == Pass::forward ? 1 : op.inputs, host);
}

}  // namespace parorch::cpu
