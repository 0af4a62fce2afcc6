#include "orchestrator/fetch/checksum.hpp"

#include <fmt/format.h>
#include <openssl/evp.h>

#include <array>
#include <fstream>
#include <memory>
#include <vector>

namespace parorch {
namespace {

std::string digest(const EVP_MD* kind, const std::string& prefix,
                   const std::filesystem::path& path) {
  const std::unique_ptr<EVP_MD_CTX, void (*)(EVP_MD_CTX*)> context(EVP_MD_CTX_new(),
                                                                   EVP_MD_CTX_free);
  if (EVP_DigestInit_ex(context.get(), kind, nullptr) != 1)
    throw std::runtime_error("OpenSSL cannot compute the checksum");
  EVP_DigestUpdate(context.get(), prefix.data(), prefix.size());
  std::ifstream file(path, std::ios::binary);
  std::vector<char> bytes(1 << 20);
  while (file.read(bytes.data(), std::ssize(bytes)).gcount() > 0)
    EVP_DigestUpdate(context.get(), bytes.data(), static_cast<std::size_t>(file.gcount()));
  std::array<unsigned char, EVP_MAX_MD_SIZE> sum{};
  unsigned size = 0;
  EVP_DigestFinal_ex(context.get(), sum.data(), &size);
  std::string text;
  for (unsigned i = 0; i < size; ++i) text += fmt::format("{:02x}", sum.at(i));
  return text;
}

}  // namespace

bool matches_etag(const std::filesystem::path& file, const std::string& etag) {
  constexpr std::size_t kSha1Digits = 40;
  constexpr std::size_t kSha256Digits = 64;
  if (etag.find_first_not_of("0123456789abcdef") != std::string::npos) return true;
  if (etag.size() == kSha256Digits) return digest(EVP_sha256(), "", file) == etag;
  if (etag.size() != kSha1Digits) return true;
  // A mirror that is no Git server may hash the contents alone.
  const std::string git_header = fmt::format("blob {}", std::filesystem::file_size(file)) + '\0';
  return digest(EVP_sha1(), git_header, file) == etag || digest(EVP_sha1(), "", file) == etag;
}

}  // namespace parorch
