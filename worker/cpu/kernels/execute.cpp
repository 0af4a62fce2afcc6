#include <stdexcept>
#include <string>

#include "worker/cpu/kernels/host.hpp"

namespace parorch::cpu {

void execute(const Op& operation, const Address& address, int threads) {
  for_each_operand(operation, [](const Tensor& tensor, bool /*written*/) {
    if (size_of(tensor.type) == 2) throw std::invalid_argument("the CPU computes in fp32 only");
  });
  std::visit(
      [&]<class Body>(const Body& body) {
        if constexpr (op::Communication<Body> || op::OnHost<Body> ||
                      std::is_same_v<Body, op::Copy>) {
          throw std::invalid_argument(std::string(Body::kName) +
                                      " is not a computation of the device");
        } else if constexpr (!std::is_same_v<Body, op::Join>) {
          run(body, Host{address, threads});
        }
      },
      operation);
}

}  // namespace parorch::cpu
