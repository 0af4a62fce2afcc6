#include "common/data/mapped_file.hpp"

#include <fcntl.h>
#include <fmt/format.h>
#include <sys/mman.h>
#include <unistd.h>

#include <bit>
#include <filesystem>

#include "common/base/error.hpp"

namespace parorch {

static_assert(std::endian::native == std::endian::little);

MappedFile::MappedFile(const std::string& path) : path_(path) {
  const auto refuse = [&](const std::error_code& error) {
    throw InputError(fmt::format("cannot read {}: {}", path, error.message()));
  };
  std::error_code error;
  size_ = std::filesystem::file_size(path, error);
  if (error) refuse(error);
  if (size_ == 0) return;
  const int file = open(path.c_str(), O_RDONLY | O_CLOEXEC);
  if (file < 0) refuse({errno, std::generic_category()});
  fstat(file, &opened_);
  void* data = mmap(nullptr, size_, PROT_READ, MAP_PRIVATE, file, 0);
  error.assign(errno, std::generic_category());
  close(file);
  if (data == MAP_FAILED) refuse(error);
  data_.reset(static_cast<char*>(data), [size = size_](char* start) { munmap(start, size); });
}

struct stat MappedFile::status() const {
  struct stat now {};
  const bool same_file = stat(path_.c_str(), &now) == 0 && now.st_dev == opened_.st_dev &&
                         now.st_ino == opened_.st_ino;
  return same_file ? now : opened_;
}

std::string MappedFile::version() const {
  const struct stat now = status();
  return fmt::format("{} {}.{}", now.st_size, now.st_mtim.tv_sec, now.st_mtim.tv_nsec);
}

void MappedFile::release_pages() const { madvise(data_.get(), size_, MADV_DONTNEED); }

}  // namespace parorch
