// One model on the Hub: its files' metadata and bytes, with the token, redirects, waiting out a
// busy server, and a remedy for each refusal.
#pragma once

#include <stdexcept>

#include "orchestrator/fetch/http.hpp"

namespace parorch {

/// The message completes "cannot fetch MODEL: ".
class HubError : public std::runtime_error {
 public:
  explicit HubError(const std::string& text, bool no_connection = false)
      : std::runtime_error(text), unreachable(no_connection) {}
  bool unreachable;
};

using Say = std::function<void(const std::string&)>;

struct RemoteFile {
  enum class State : std::uint8_t { present, absent, not_served };

  std::string name;
  /// `absent` is the Hub's own word, which may be cached; a mirror's bare 404 is `not_served`.
  State state = State::present;
  std::string commit;
  std::string etag;                  ///< Safe as a file's name.
  std::optional<std::int64_t> size;  ///< In bytes.
};

/// Every member throws HubError.
class HubClient {
 public:
  HubClient(std::string id, Say say);

  /// `revision` is a branch or a commit.
  RemoteFile look_up(const std::string& revision, const std::string& name);

  /// Why the connection was cut, if it was.
  std::optional<std::string> read(const RemoteFile& file, std::int64_t first_byte,
                                  const BodySink& sink);

 private:
  [[nodiscard]] std::string url_of(const std::string& revision, const std::string& name) const;
  HttpResponse follow(HttpRequest& request);
  HttpResponse ask(HttpRequest request);
  [[nodiscard]] HubError refusal(const HttpResponse& response, const std::string& origin) const;
  [[nodiscard]] std::string access_advice(const HttpResponse& response) const;
  [[nodiscard]] std::string reason_in(const HttpResponse& response) const;

  std::string id_;
  Say say_;
  std::string endpoint_;
  std::string origin_;
  std::string token_;
  std::string token_source_;  ///< For messages.
  HttpClient http_;
};

}  // namespace parorch
