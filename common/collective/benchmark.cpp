#include "common/collective/benchmark.hpp"

#include <algorithm>
#include <nlohmann/json.hpp>

namespace parorch::comm {
namespace {

/// Calls `field(name, member)` for each plain member, which serves both directions.
template <class Body, class Field>
void each_field(Body& benchmark, Field field) {
  field("groups", benchmark.groups);
  field("devices", benchmark.devices);
  field("warmup", benchmark.warmup);
  field("iterations", benchmark.iterations);
  field("verify", benchmark.verify);
  field("line_up", benchmark.line_up);
  field("matmul", benchmark.matmul);
  field("fault", benchmark.fault);
  field("fault_rank", benchmark.fault_rank);
}

}  // namespace

const std::vector<std::string>& collective_names() {
  static const std::vector<std::string> names = {
      "allreduce",      "allgather", "reducescatter", "broadcast", "reduce",  "alltoall",
      "alltoallsingle", "gather",    "scatter",       "barrier",   "sendrecv"};
  return names;
}

const std::vector<std::string>& reduction_names() {
  static const std::vector<std::string> names = {"sum", "prod", "max", "min", "avg"};
  return names;
}

const std::vector<std::string>& element_names() {
  static const std::vector<std::string> names = {"float32", "float64", "float16", "bfloat16",
                                                 "int32",   "int64",   "float8"};
  return names;
}

const std::string& name_of(Collective collective) {
  return collective_names().at(static_cast<std::size_t>(collective));
}

const std::string& name_of(Reduction reduction) {
  return reduction_names().at(static_cast<std::size_t>(reduction));
}

const std::string& name_of(Element element) {
  return element_names().at(static_cast<std::size_t>(element));
}

bool reduces(Collective collective) {
  using enum Collective;
  return collective == allreduce || collective == reducescatter || collective == reduce;
}

bool synchronises(Collective collective) {
  using enum Collective;
  return collective != broadcast && collective != reduce && collective != gather &&
         collective != scatter && collective != sendrecv;
}

Shape shape_of(const Case& test, int group_size) {
  const std::int64_t count = test.count;
  const std::int64_t share = std::max<std::int64_t>(1, count / group_size);
  switch (test.collective) {
    case Collective::allgather:
    case Collective::gather:
      return {count, count, count * group_size};
    case Collective::scatter:
      return {count, count * group_size, count};
    case Collective::alltoall:
      return {count, count * group_size, count * group_size};
    case Collective::alltoallsingle:
      return {share, share * group_size, share * group_size};
    case Collective::reducescatter:
      return {share, share * group_size, share};
    case Collective::barrier:
      return {};
    case Collective::allreduce:
    case Collective::broadcast:
    case Collective::reduce:
    case Collective::sendrecv:
      return {count, count, count};
  }
  unreachable();
}

std::int64_t total_bytes(const Case& test, int group_size) {
  const Shape shape = shape_of(test, group_size);
  return std::max(shape.input, shape.output) * size_of(test.element);
}

double bus_factor(Collective collective, int group_size) {
  using enum Collective;
  if (collective == broadcast || collective == reduce || collective == sendrecv) return 1;
  return (collective == allreduce ? 2.0 : 1.0) * (group_size - 1) / group_size;
}

std::string case_figure(std::size_t index) { return "case" + std::to_string(index); }

void to_json(Json& json, const Benchmark& benchmark) {
  each_field(benchmark, [&](const char* name, const auto& member) { json[name] = member; });
  Json& cases = json["cases"] = Json::array();
  for (const Case& test : benchmark.cases)
    cases.push_back({test.collective, test.reduction, test.element, test.count, test.pair});
}

void from_json(const Json& json, Benchmark& benchmark) {
  each_field(benchmark, [&](const char* name, auto& member) { json.at(name).get_to(member); });
  for (const Json& test : json.at("cases")) {
    benchmark.cases.push_back({test.at(0).get<Collective>(), test.at(1).get<Reduction>(),
                               test.at(2).get<Element>(), test.at(3).get<std::int64_t>(),
                               test.at(4).get<Ranks>()});
  }
}

}  // namespace parorch::comm
