#include "worker/rank/heartbeat.hpp"

namespace parorch {
namespace {

constexpr std::chrono::milliseconds kInterval{100};

}  // namespace

Heartbeat::Heartbeat(Link& link) : link_(link) {
  enter("start");
  thread_ = std::jthread([this](const std::stop_token& stop) {
    std::unique_lock lock(mutex_);
    while (!stopped_.wait_for(lock, stop, kInterval, [&] { return stop.stop_requested(); })) beat();
  });
}

void Heartbeat::watch(const Backend& backend, const Program& program) {
  const std::lock_guard lock(mutex_);
  backend_ = &backend;
  program_ = &program;
}

void Heartbeat::enter(const std::string& phase, int step) {
  const std::lock_guard lock(mutex_);
  own_.phase = phase;
  own_.step = step;
  deadline_.reset();
  beat();
}

void Heartbeat::tick() {
  const std::lock_guard lock(mutex_);
  ++own_.ticks;
}

void Heartbeat::wait_in(const std::string& where) {
  const std::lock_guard lock(mutex_);
  own_.waiting = !where.empty();
  own_.where = where;
}

void Heartbeat::set_deadline(std::chrono::seconds limit, protocol::Error error) {
  const std::lock_guard lock(mutex_);
  deadline_ = {limit, std::move(error)};
  last_moved_ = Clock::now();
}

void Heartbeat::beat() {
  protocol::Progress progress = own_;
  if (backend_ != nullptr) {
    const Position position = backend_->position();
    progress.ticks += position.ticks;
    if (position.waiting_in >= 0) {
      progress.waiting = true;
      progress.where = describe(program_->step.at(position.waiting_in));
    }
  }
  link_.send(progress);
  if (progress.ticks != last_ticks_) last_moved_ = Clock::now();
  last_ticks_ = progress.ticks;
  if (deadline_ && Clock::now() - last_moved_ > deadline_->limit) link_.fail(deadline_->error);
}

}  // namespace parorch
