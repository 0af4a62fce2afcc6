#include "orchestrator/group/rank_messages.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <chrono>
#include <climits>
#include <cmath>
#include <tuple>

#include "common/base/terminal.hpp"
#include "common/base/text.hpp"

namespace parorch {
namespace {

constexpr std::size_t kMaxStoreBytes = std::size_t{256} << 20U;
constexpr std::size_t kStoreEntryBytes = 256;  // What a key costs beside its text.
constexpr std::size_t kMaxKeyBytes = 1024;
constexpr std::size_t kMaxWantedKeys = 1024;
constexpr std::size_t kMaxSteps = 250'000;
constexpr std::size_t kMaxHelloBytes = 1024;
constexpr std::size_t kMaxPlaceBytes = 200;

}  // namespace

RankMessages::RankMessages(GroupEvidence& evidence, const Json& job,
                           std::function<void(ConnectionId, const Line&)> reply)
    : evidence_(evidence),
      reply_(std::move(reply)),
      reports_(evidence.ranks.size()),
      figure_bytes_(evidence.ranks.size()) {
  put({protocol::kJobKey, job});
  put({protocol::kStopKey, nullptr});
}

void RankMessages::ask_to_stop() {
  if (std::exchange(asked_to_stop_, true)) return;
  std::int64_t step = 0;
  for (const RankEvidence& rank : evidence_.ranks)
    step =
        std::max(step, std::int64_t{rank.progress.step} + (rank.progress.phase == "train" ? 2 : 0));
  put({protocol::kStopKey, step});
}

void RankMessages::receive(ConnectionId id, std::string_view bytes) {
  Connection& connection = connections_[id];
  while (!bytes.empty()) {
    if (connection.stream) {
      if (connection.rank < reports_.size())
        listener_.on_output(*connection.rank, *connection.stream, bytes);
      return;
    }
    const std::string_view piece = bytes.substr(0, bytes.find('\n'));
    const bool ended = piece.size() < bytes.size();
    bytes.remove_prefix(piece.size() + (ended ? 1 : 0));
    const std::size_t limit = connection.rank ? protocol::kMaxLineBytes : kMaxHelloBytes;
    connection.overlong = connection.overlong || connection.partial.size() + piece.size() > limit;
    if (!connection.overlong) connection.partial.append(piece);
    if (!ended) return;
    const std::string line = std::move(connection.partial);
    connection.partial.clear();
    if (!std::exchange(connection.overlong, false)) handle(id, connection, line);
  }
}

void RankMessages::close(ConnectionId id) {
  if (!connections_[id].stream) receive(id, "\n");
  connections_.erase(id);
}

void RankMessages::handle(ConnectionId id, Connection& connection, std::string_view line) {
  // The parser reports garbage by throwing, which is slow.
  if (line.find("\"type\"") == std::string_view::npos) return;
  std::optional<protocol::Message> message = protocol::decode(line);
  if (!message) return;
  if (const auto* hello = std::get_if<protocol::Hello>(&*message))
    return greet(id, connection, *hello);
  if (!connection.rank || *connection.rank >= reports_.size()) return;
  RankEvidence& rank = evidence_.ranks.at(*connection.rank);
  if (auto* progress = std::get_if<protocol::Progress>(&*message)) {
    note(rank, std::move(*progress));
  } else if (const auto* step = std::get_if<protocol::Step>(&*message)) {
    timed_by_hook_ = timed_by_hook_ || connection.from_hook;
    connection.from_hook ? note_timed(*connection.rank, *step)
                         : note(*connection.rank, *step, false);
  } else if (const auto* status = std::get_if<protocol::WaitStatus>(&*message)) {
    note(rank, *status);
  } else if (std::holds_alternative<protocol::Finished>(*message)) {
    if (counter_ != nullptr) counter_->note_finished(*connection.rank);
  } else if (const auto* report = std::get_if<protocol::Report>(&*message)) {
    note(*connection.rank, *report, line.size());
  } else if (const auto* entry = std::get_if<protocol::Put>(&*message)) {
    put(*entry);
  } else if (const auto* get = std::get_if<protocol::Get>(&*message)) {
    if (const auto found = store_.find(get->key); found != store_.end()) {
      reply_(id, found->second);
    } else if (get->key.size() <= kMaxKeyBytes && connection.wanted.size() < kMaxWantedKeys) {
      connection.wanted.insert(get->key);
    }
  } else if (!rank.error) {
    rank.error = std::get<protocol::Error>(std::move(*message));
    rank.error_s = evidence_.now_s;
  }
}

void RankMessages::greet(ConnectionId id, Connection& connection, protocol::Hello hello) {
  if (listener_.on_hello) listener_.on_hello(id, hello);
  if (hello.rank < 0 || hello.rank >= std::ssize(reports_)) return;
  connection.rank = hello.rank;
  connection.from_hook = hello.role == "hook";
  if (!listener_.on_output) return;
  if (hello.role == "stdout") connection.stream = OutputStream::out;
  if (hello.role == "stderr") connection.stream = OutputStream::err;
}

bool RankMessages::has_hook(int rank) const {
  return std::ranges::any_of(connections_, [&](const auto& entry) {
    return entry.second.from_hook && entry.second.rank == rank;
  });
}

void RankMessages::resize(std::size_t ranks) {
  evidence_.ranks.resize(ranks);
  reports_.resize(ranks);
  figure_bytes_.resize(ranks);
}

void RankMessages::note(RankEvidence& rank, const protocol::WaitStatus& status) {
  rank.frozen = WIFSTOPPED(status.wait_status);
  if (rank.frozen || WIFCONTINUED(status.wait_status) || status.stopped) return;
  (status.wrapped && rank.steps_done == 0 ? rank.wrapped_exit : rank.exit) =
      RankExit::of(status.wait_status, evidence_.now_s);
}

void RankMessages::note_timed(std::size_t number, const protocol::Step& step) {
  if (counter_ == nullptr || !counter_->count(number, step)) return;
  if (!std::exchange(timed_by_us_, true)) {
    for (RankReport& report : reports_) {
      for (protocol::Step& own : report.steps) own.ms.reset();
    }
  }
  note(number, step, true);
}

void RankMessages::put(const protocol::Put& entry) {
  if (evidence_.trouble) return;
  Line& line = store_[entry.key];
  store_bytes_ += line ? 0 : entry.key.size() + kStoreEntryBytes;
  store_bytes_ -= line ? line->size() : 0;
  line = std::make_shared<const std::string>(protocol::encode(entry));
  store_bytes_ += line->size();
  if (store_bytes_ > kMaxStoreBytes) {
    evidence_.trouble = {
        .message = fmt::format("the ranks put over {} into parorch's store",
                               format_bytes(static_cast<std::int64_t>(kMaxStoreBytes))),
        .hint = "the store is for addresses and small figures: send data through the collectives",
        .at_s = evidence_.now_s};
  }
  for (auto& [id, connection] : connections_) {
    if (connection.wanted.erase(entry.key) > 0) reply_(id, line);
  }
}

void RankMessages::note(RankEvidence& rank, protocol::Progress progress) {
  reports_progress_ = true;
  rank.heartbeat_s = evidence_.now_s;
  if (rank.error) return;  // Its place is then where it failed.
  progress.phase = quotable(progress.phase, kMaxPlaceBytes);
  progress.where = quotable(progress.where, kMaxPlaceBytes);
  const auto position = [](const protocol::Progress& of) {
    return std::tie(of.phase, of.step, of.ticks);
  };
  if (position(progress) != position(rank.progress)) rank.moved_s = evidence_.now_s;
  rank.progress = std::move(progress);
}

void RankMessages::note(std::size_t number, protocol::Step step, bool timed_by_us) {
  if (timed_by_us_ && !timed_by_us) step.ms.reset();
  reports_progress_ = true;
  RankEvidence& rank = evidence_.ranks.at(number);
  // Output and messages travel apart, so an error of the last moment may be later than this step.
  rank.output.survived(evidence_.now_s - 1);
  rank.moved_s = evidence_.now_s;
  ++rank.steps_done;
  if (!rank.heartbeat_s && step.step < INT_MAX) rank.progress.step = step.step + 1;
  if (step.loss && !std::isfinite(*step.loss) && !rank.bad_loss_step)
    rank.bad_loss_step = step.step;
  RankReport& report = reports_.at(number);
  if (report.steps.size() == kMaxSteps) return;
  report.steps.push_back(step);
  const std::chrono::duration<double> now = std::chrono::steady_clock::now().time_since_epoch();
  report.step_ends_s.push_back(now.count());
}

void RankMessages::note(std::size_t number, const protocol::Report& report,
                        std::size_t line_bytes) {
  Json& figures = reports_.at(number).figures;
  std::size_t& bytes = figure_bytes_.at(number);
  constexpr std::size_t kMaxBytes = 2 * protocol::kMaxLineBytes;
  if (!report.figures.is_object() || bytes > kMaxBytes) return;
  for (const auto& figure : report.figures.items()) {
    Json& kept = figures[figure.key()];
    if (kept.is_object() && figure.value().is_object()) {
      kept.update(figure.value());
    } else {
      kept = figure.value();
    }
  }
  bytes += line_bytes;
  if (bytes > kMaxBytes) bytes = figures.dump().size();  // Most may have replaced earlier ones.
}

std::vector<RankReport> RankMessages::take_reports() {
  for (std::size_t number = 0; number < reports_.size(); ++number) {
    reports_[number].host = evidence_.ranks[number].host;
  }
  return std::move(reports_);
}

}  // namespace parorch
