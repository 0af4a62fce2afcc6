// One large allocation of host memory.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>

namespace parorch {

class Arena {
 public:
  /// Takes addresses only. Throws OutOfMemory.
  explicit Arena(std::int64_t bytes);
  ~Arena();
  Arena(const Arena&) = delete;
  Arena& operator=(const Arena&) = delete;

  /// Takes the pages now, so that no step pays for them: zeros first, and then NaNs, which expose
  /// a program that reads what it has not written. Throws OutOfMemory if other processes have used
  /// up the memory meanwhile.
  void fill(std::int64_t zero_bytes, const std::function<void()>& tick);

  /// Throws OutOfMemory unless the host has room for the pages after the first `taken_bytes`.
  void require_rest(std::int64_t taken_bytes) const;

  [[nodiscard]] std::byte* data() const { return data_; }

 private:
  std::int64_t bytes_;
  std::byte* data_ = nullptr;
};

}  // namespace parorch
