#include "orchestrator/record/legend.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <array>

#include "common/base/terminal.hpp"
#include "common/base/words.hpp"

namespace parorch {
namespace {

struct Term {
  std::string_view name;
  std::string_view meaning;
};

// In the order in which a table has them. N stands for a number.
constexpr auto kAbbreviations = std::to_array<Term>({
    {"zero0", "DDP"},
    {"zero1", "ZeRO-1 (sharded optimizer)"},
    {"zero2", "ZeRO-2 (sharded optimizer and gradients), or FSDP without resharding"},
    {"zero3", "ZeRO-3 or FSDP (weights sharded too)"},
    {"megatron", "tp and pp without ZeRO"},
    {"tpN", "tensor-parallel degree"},
    {"ppN", "pipeline stages"},
    {"cpN", "context-parallel degree"},
    {"epN", "expert-parallel degree"},
    {"shN", "sharded over N ranks (HSDP)"},
    {"rc", "full activation recompute"},
    {"rcN", "recompute of N layers a stage"},
    {"sel", "selective recompute"},
    {"sp", "sequence parallelism"},
    {"vN", "N interleaved virtual stages"},
    {"zb", "zero-bubble schedule"},
    {"tie", "within the noise of the fastest"},
});

constexpr auto kHeadings = std::to_array<Term>({
    {"batch", "global batch"},
    {"micro", "samples in a microbatch"},
    {"GB", "peak memory of the fullest GPU, in 10^9 bytes"},
    {"free", "GB left on it"},
    {"?", "too close to call, so ranked below the safe layouts"},
    {"MFU", "model FLOPs a second over the GPU's peak"},
    {"exposed", "ms of communication that computation does not hide"},
    {"bubble", "ms that a pipeline stage is idle"},
    {"offload", "ms of waiting for the optimizer on the host"},
    {"host", "memory of a rank on the host"},
    {"days", "of the whole training"},
    {"cost", "its GPU-hours times --price"},
    {"scaling", "speed of one GPU, against the first row that fits"},
    {"of best", "speed against the fastest layout"},
    {"spread", "its noise over steps and runs"},
    {"memory", "peak of the fullest rank"},
    {"host AdamW GB/s", "memory traffic of the host's optimizer"},
    {"accumulate ms", "a ZenFlow step without a host update"},
    {"update ms", "one with it"},
    {"stall ms", "waiting for that update"},
    {"gain", "the copies' joint speed over one copy's"},
    {"calls", "in each training step"},
    {"p50 us", "median time of a call"},
    {"p99 us", "its 99th percentile"},
    {"algbw GB/s", "size over time"},
    {"busbw GB/s", "the links' rate, as in nccl-tests"},
    {"verified", "every element was right"},
    {"latency us", "median time at the smallest size"},
    {"bus GB/s", "nccl-tests' busbw at the largest size"},
    {"of peers", "that reading against the median of like nodes"},
    {"change", "B's step time against A's"},
    {"mostly in", "the kind of work that changed most"},
});

}  // namespace

void Legend::add(std::string_view heading) {
  const auto* term = std::ranges::find(kHeadings, heading, &Term::name);
  if (term != kHeadings.end()) terms_.insert(kAbbreviations.size() + (term - kHeadings.begin()));
}

void Legend::add_words_of(std::string_view cell) {
  std::string words(cell);
  std::ranges::replace_if(
      words, [](char c) { return c == '_' || c == ','; }, ' ');
  for (const std::string& word : split(words, ' ')) {
    const std::size_t digits = word.find_last_not_of("0123456789") + 1;
    const std::string numbered = digits < word.size() ? word.substr(0, digits) + "N" : word;
    const auto* term = std::ranges::find_if(kAbbreviations, [&](const Term& known) {
      return known.name == word || known.name == numbered;
    });
    if (term != kAbbreviations.end()) terms_.insert(term - kAbbreviations.begin());
  }
}

std::string Legend::text() const {
  std::vector<std::string> parts;
  for (const std::size_t i : terms_) {
    const Term& term =
        i < kAbbreviations.size() ? kAbbreviations.at(i) : kHeadings.at(i - kAbbreviations.size());
    parts.push_back(fmt::format("{} = {}", term.name, term.meaning));
  }
  return parts.empty() ? "" : joined(parts, "; ") + ".";
}

std::string Legend::terminal_text() const { return paragraph(text(), "  "); }

}  // namespace parorch
