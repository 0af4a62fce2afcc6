#include "worker/host/team.hpp"

#ifdef __x86_64__
#include <xmmintrin.h>
#endif

#include <algorithm>
#include <utility>

#include "common/base/cpus.hpp"

namespace parorch {
namespace {

/// The moments of a weight without gradient decay into subnormal numbers, on which some processors
/// are a hundred times slower.
void flush_subnormals() {
#ifdef __x86_64__
  constexpr unsigned kInputsAndResults = 0x8040;
  _mm_setcsr(_mm_getcsr() | kInputsAndResults);
#endif
}

}  // namespace

Team::Team(const std::vector<int>& cpus, int threads, std::function<void()> tick)
    : tick_(std::move(tick)) {
  for (int i = 0; i < (cpus.empty() ? threads : std::ssize(cpus)); ++i) {
    threads_.emplace_back([this, cpu = cpus.empty() ? -1 : cpus[i]](const std::stop_token& stop) {
      if (cpu >= 0) pin_thread({cpu});
      flush_subnormals();
      serve(stop);
    });
  }
}

void Team::start(Job job) {
  if (job.count == 0) return;
  const bool one_chunk = job.count <= job.chunk;
  {
    const std::lock_guard lock(mutex_);
    if (job.bytes > 0 && counted_jobs_++ == 0) counted_to_ = Clock::now();
    jobs_.emplace_back(std::move(job));
  }
  one_chunk ? started_.notify_one() : started_.notify_all();
}

void Team::wait(int name) {
  std::unique_lock lock(mutex_);
  ended_.wait(lock, [&] {
    return std::ranges::none_of(jobs_, [&](const Running& r) { return r.job.name == name; });
  });
}

void Team::wait_for_all() {
  std::unique_lock lock(mutex_);
  ended_.wait(lock, [&] { return jobs_.empty(); });
}

double Team::gb_per_s() const {
  const std::lock_guard lock(mutex_);
  const std::chrono::duration<double, std::nano> ns = busy_;
  return moved_bytes_ > 0 ? static_cast<double>(moved_bytes_) / ns.count() : 0;
}

void Team::serve(const std::stop_token& stop) {
  std::unique_lock lock(mutex_);
  auto open = jobs_.end();
  const auto has_work = [&] {
    open = std::ranges::find_if(jobs_, [](const Running& r) { return r.next < r.job.count; });
    return open != jobs_.end();
  };
  while (started_.wait(lock, stop, has_work)) {
    const Job& job = open->job;
    ++open->workers;
    lock.unlock();
    for (std::int64_t at = 0; (at = open->next.fetch_add(job.chunk)) < job.count; tick_())
      job.task({at, std::min(job.count, at + job.chunk)});
    lock.lock();
    if (--open->workers > 0) continue;
    if (job.bytes > 0) {
      const Clock::time_point now = Clock::now();
      busy_ += now - std::exchange(counted_to_, now);
      moved_bytes_ += job.bytes;
      --counted_jobs_;
    }
    jobs_.erase(open);
    ended_.notify_all();
  }
}

}  // namespace parorch
