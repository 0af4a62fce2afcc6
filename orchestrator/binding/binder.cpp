#include "orchestrator/binding/binder.hpp"

#include "common/base/cpus.hpp"
#include "orchestrator/binding/gpu_buses.hpp"

namespace parorch {

Binder::Binder(const BindRequest& request, const Variables& env)
    : apart_(request.apart),
      topology_(request.on_gpu ? gpu_buses(env) : std::vector<std::string>()),
      bindings_(plan_binding(topology_.layout(), request)) {}

const RankBinding& Binder::start(int local_rank, Variables& env,
                                 const std::function<void()>& spawn) {
  RankBinding& binding = bindings_.at(local_rank);
  if (apart_) {
    env[kLaunchCpusVariable] = format_cpus(binding.launch);
    env[kOptimizerCpusVariable] = format_cpus(binding.optimizer);
    env.emplace("OMP_NUM_THREADS", std::to_string(binding.physical_cores));
  }
  topology_.enter(binding);
  spawn();
  topology_.leave();
  return binding;
}

}  // namespace parorch
