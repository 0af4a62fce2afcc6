// Single HTTP requests through libcurl, which follows the environment's proxies. Redirects are left
// to the caller, who decides which host gets the token.
#pragma once

#include <cstdint>
#include <exception>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <string_view>

namespace parorch {

struct HttpResponse {
  enum class Failure : std::uint8_t { none, unreachable, certificate, cut };

  Failure failure = Failure::none;
  std::string failure_text;
  long status = 0;
  std::map<std::string, std::string> headers;  ///< By lower-case name.
  std::string location;                        ///< Absolute; empty unless it is a redirect.

  /// Empty if it was not sent.
  [[nodiscard]] std::string header(const std::string& name) const;
  [[nodiscard]] std::optional<std::int64_t> number(const std::string& name) const;
};

/// Takes a successful response's body as it comes. What it throws ends the request.
using BodySink = std::function<void(const HttpResponse&, std::string_view bytes)>;

struct HttpRequest {
  std::string url;
  std::string token;            ///< Empty for none.
  std::int64_t first_byte = 0;  ///< The server may ignore it.
  long stall_s = 10;            ///< The longest silence.
  BodySink sink;                ///< Without one, the request is a HEAD.
};

/// Keeps its connections open between requests.
class HttpClient {
 public:
  HttpClient();

  HttpResponse send(const HttpRequest& request);

 private:
  std::unique_ptr<void, void (*)(void*)> curl_;
};

/// "https://huggingface.co", with the port unless it is the scheme's own, and never a password.
/// Empty for what is no HTTP or HTTPS address.
std::string origin_of(const std::string& url);

/// Percent-encoded, but for its slashes.
std::string escaped_path(const std::string& path);

}  // namespace parorch
