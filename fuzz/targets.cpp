#include "fuzz/targets.hpp"

#include <sys/mman.h>
#include <unistd.h>

#include <cmath>
#include <map>
#include <set>

#include "common/base/cpus.hpp"
#include "common/base/error.hpp"
#include "common/base/json_file.hpp"
#include "common/base/loose_json.hpp"
#include "common/base/text_file.hpp"
#include "common/base/values.hpp"
#include "common/config/keys.hpp"
#include "common/data/safetensors.hpp"
#include "orchestrator/comm/sizes.hpp"
#include "orchestrator/compare/comparison.hpp"
#include "orchestrator/compare/pytorch.hpp"
#include "orchestrator/group/rank_messages.hpp"
#include "orchestrator/process/descriptor.hpp"
#include "orchestrator/process/frames.hpp"

namespace parorch::fuzz {
namespace {

void require(bool holds, const char* promise) {
  if (!holds) throw std::logic_error(promise);
}

class MemoryFile {
 public:
  explicit MemoryFile(std::string_view bytes) : file_(memfd_create("input", MFD_CLOEXEC)) {
    require(write(file_.get(), bytes.data(), bytes.size()) == std::ssize(bytes), "it is written");
  }
  [[nodiscard]] std::string path() const { return "/proc/self/fd/" + std::to_string(file_.get()); }

 private:
  Descriptor file_;
};

/// The first byte is the size of the pieces in which the rest arrives.
void frames(std::string_view input) {
  if (input.empty()) return;
  const auto read = [&](std::size_t piece) {
    FrameReader reader;
    std::string all;
    for (std::size_t at = 1; at < input.size(); at += piece)
      reader.feed(input.substr(at, piece), [&](const Frame& frame) { all += encode_frame(frame); });
    return all;
  };
  const std::size_t piece = 1 + static_cast<unsigned char>(input.front());
  require(read(piece) == read(input.size()), "frames do not depend on how the bytes arrive");
}

void messages(std::string_view input) {
  GroupEvidence evidence;
  evidence.ranks.resize(2);
  RankMessages receiver(evidence, Json::object(), [](ConnectionId, const RankMessages::Line&) {});
  receiver.receive({0, 0}, input);
  receiver.close({0, 0});
  receiver.take_reports();
  if (const auto message = protocol::decode(input.substr(0, input.find('\n'))))
    require(protocol::decode(protocol::encode(*message)).has_value(), "a message can be sent on");
}

void safetensors(std::string_view input) {
  const MemoryFile memory(input);
  const MappedFile file(memory.path());
  const std::string_view all = file.bytes();
  for (const StoredTensor& tensor : read_safetensors(file, "")) {
    require(tensor.bytes.begin() >= all.begin() && tensor.bytes.end() <= all.end(),
            "a tensor lies in its file");
    for (const std::int64_t length : tensor.shape) require(length >= 0, "no length is negative");
  }
}

void compare_both_ways(const compare::Profile& a, const compare::Profile& b) {
  if (!a.has_time() || !b.has_time()) return;
  for (const compare::Comparison& result : {compare_profiles(a, b), compare_profiles(b, a)}) {
    require(std::isfinite(result.change), "the change is a number");
    for (const compare::Cause& cause : result.categories)
      require(std::isfinite(cause.delta_ms()), "a difference is a number");
  }
  for (const compare::Cause& cause : compare_profiles(a, a).categories)
    require(!cause.counts, "a profile against itself shows no cause");
}

/// A form feed parts A from B.
void table(std::string_view input) {
  const std::size_t cut = input.find('\f');
  const compare::Table a = compare::parse_table(input.substr(0, cut));
  const compare::Table b = compare::parse_table(input.substr(cut + 1));
  if (!a.rows.empty() && !b.rows.empty()) compare_both_ways(table_profile(a), table_profile(b));
}

void trace(std::string_view input) {
  const MemoryFile memory(input);
  InputFile file(memory.path());
  const compare::Profile profile = compare::trace_profile(compare::read_trace(file));
  compare::Profile slower = profile;
  slower.ranks.front().parts.at(input.size() % kCategoryNames.size()).ms += slower.total_ms;
  slower.total_ms *= 2;
  compare_both_ways(profile, slower);
}

void sizes(std::string_view input) {
  const std::string text(input);
  try {
    require(read_bytes(text) > 0, "a memory size is positive");
  } catch (const InputError&) {
  }
  for (const std::int64_t bytes : comm::read_sizes(text))
    require(bytes > 0 && bytes <= 1'000'000'000'000, "a message size is in range");
}

void cores(std::string_view input) {
  const auto cpus = parse_cpus(input);
  if (!cpus) return;
  require(std::set(cpus->begin(), cpus->end()).size() == cpus->size(), "no CPU is named twice");
  require(parse_cpus(format_cpus(*cpus)) == cpus, "a list reads back as it was written");
}

void settings(std::string_view input) {
  const std::string text = as_utf8(std::string(input), "the file");
  const Json json = parse_json(text, "the file");
  require(parse_strict_json(plain_json(text, PythonNumbers::null)) == json,
          "respelling changes no meaning");
  const Json keys = normalize_keys(json);
  try {
    require(normalize_keys(keys) == keys, "normalized keys stay as they are");
  } catch (const InputError& error) {
    require(false, error.what());
  }
}

}  // namespace

void try_input(const std::string& name, std::string_view input) {
  static const std::map<std::string, void (*)(std::string_view)> targets = {
      {"frames", frames}, {"messages", messages}, {"safetensors", safetensors},
      {"table", table},   {"trace", trace},       {"sizes", sizes},
      {"cores", cores},   {"settings", settings}};
  try {
    targets.at(name)(input);
  } catch (const InputError&) {
  }
}

}  // namespace parorch::fuzz
