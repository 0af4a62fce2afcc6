#include "worker/host/arena.hpp"

#include <fmt/format.h>
#include <sys/mman.h>

#include <algorithm>
#include <system_error>

#include "common/base/text.hpp"
#include "worker/backend/backend.hpp"
#include "worker/host/host_memory.hpp"

namespace parorch {

Arena::Arena(std::int64_t bytes) : bytes_(bytes) {
  void* data = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (data == MAP_FAILED) {
    const std::string reason = std::generic_category().message(errno);
    const std::int64_t free = host_memory().free_bytes;
    throw OutOfMemory(fmt::format(
        "the host refused {} ({}); it has {} free{}", format_bytes(bytes), reason,
        format_bytes(free), free > bytes ? ", so check ulimit -v and vm.overcommit_memory" : ""));
  }
  madvise(data, bytes, MADV_HUGEPAGE);
  data_ = static_cast<std::byte*>(data);
}

Arena::~Arena() { munmap(data_, bytes_); }

void Arena::require_rest(std::int64_t taken_bytes) const {
  if (const std::int64_t free = host_memory().free_bytes; free < bytes_ - taken_bytes) {
    throw OutOfMemory(fmt::format("{} more are needed, of {} in all; the host now has {} free",
                                  format_bytes(bytes_ - taken_bytes), format_bytes(bytes_),
                                  format_bytes(free)));
  }
}

void Arena::fill(std::int64_t zero_bytes, const std::function<void()>& tick) {
  constexpr std::int64_t kPieceBytes = std::int64_t{64} << 20U;
  for (std::int64_t begin = 0; begin < bytes_; begin += kPieceBytes) {
    require_rest(begin);
    const std::int64_t end = std::min(bytes_, begin + kPieceBytes);
    const std::int64_t middle = std::clamp(zero_bytes, begin, end);
    std::fill(data_ + begin, data_ + middle, std::byte{0});
    std::fill(data_ + middle, data_ + end, std::byte{0xff});
    tick();
  }
}

}  // namespace parorch
