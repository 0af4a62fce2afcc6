#include "orchestrator/fetch/hub_client.hpp"

#include <curl/curl.h>
#include <fmt/format.h>

#include <algorithm>
#include <fstream>
#include <thread>

#include "common/base/terminal.hpp"
#include "common/hub/cache.hpp"

namespace parorch {
namespace {

using Failure = HttpResponse::Failure;

constexpr int kMostRedirects = 10;
constexpr int kMostTries = 4;
/// A longer wait is the user's to decide on.
constexpr std::int64_t kLongestWaitS = 10;

long timeout_s(const char* variable) {
  constexpr long kUsualS = 10;
  constexpr long kLongestS = 3600;
  const long seconds = std::strtol(first_variable({variable}).value_or("").c_str(), nullptr, 10);
  return seconds > 0 ? std::min(seconds, kLongestS) : kUsualS;
}

/// From Retry-After, in seconds or as a date, or from the Hub's `RateLimit: "api";r=0;t=55`.
std::optional<std::int64_t> asked_wait_s(const HttpResponse& response) {
  if (const auto seconds = response.number("retry-after")) return seconds;
  if (const time_t date = curl_getdate(response.header("retry-after").c_str(), nullptr); date > 0)
    return std::max<std::int64_t>(date - std::time(nullptr), 0);
  const std::string limit = response.header("ratelimit");
  const std::size_t reset = limit.rfind("t=");
  if (response.status != 429 || reset == std::string::npos) return std::nullopt;
  return std::max(std::strtol(limit.c_str() + reset + 2, nullptr, 10), 0L);
}

bool is_busy(const HttpResponse& response) {
  return response.status == 408 || response.status == 429 || response.status / 100 == 5;
}

std::string etag_in(const HttpResponse& response) {
  std::string etag = response.header("x-linked-etag");
  if (etag.empty()) etag = response.header("etag");
  if (etag.starts_with("W/")) etag.erase(0, 2);
  std::erase(etag, '"');
  return etag;
}

}  // namespace

HubClient::HubClient(std::string id, Say say)
    : id_(std::move(id)),
      say_(std::move(say)),
      endpoint_(first_variable({"HF_ENDPOINT"}).value_or("https://huggingface.co")) {
  endpoint_.erase(endpoint_.find_last_not_of('/') + 1);
  origin_ = origin_of(endpoint_);
  if (origin_.empty())
    throw HubError("HF_ENDPOINT is not a URL; it must start with https:// or http://", true);
  if (is_switched_on({"HF_HUB_DISABLE_IMPLICIT_TOKEN"})) return;
  for (const char* name : {"HF_TOKEN", "HUGGING_FACE_HUB_TOKEN"}) {
    if (!token_.empty()) break;
    token_ = first_variable({name}).value_or("");
    token_source_ = name;
  }
  if (token_.empty()) {
    token_source_ = hub_token_file();
    std::ifstream(token_source_) >> token_;
  }
  std::erase_if(token_, [](unsigned char letter) { return letter <= ' '; });
}

std::string HubClient::url_of(const std::string& revision, const std::string& name) const {
  return fmt::format("{}/{}/resolve/{}/{}", endpoint_, id_, escaped_path(revision),
                     escaped_path(name));
}

/// Leaves the last address in `request`.
HttpResponse HubClient::follow(HttpRequest& request) {
  for (int redirects = 0; redirects <= kMostRedirects; ++redirects) {
    const std::string origin = origin_of(request.url);
    request.token = origin == origin_ ? token_ : "";
    HttpResponse response = http_.send(request);
    if (response.location.empty()) return response;
    const std::string next = origin_of(response.location);
    // A storage server's own ETag is no checksum of the file, so the Hub's is the one to keep.
    const bool described = !response.header("x-repo-commit").empty() &&
                           !etag_in(response).empty() &&
                           (next != origin || !response.header("x-linked-etag").empty());
    if (!request.sink && described) return response;
    if (next.empty())
      throw HubError(origin + " redirects to what is not an HTTP address; check HF_ENDPOINT");
    request.url = response.location;
  }
  throw HubError(origin_ + " redirects without end; check HF_ENDPOINT and the proxy");
}

/// Returns what the caller can deal with: success, a missing file, or a body that was cut.
HttpResponse HubClient::ask(HttpRequest request) {
  const std::string url = request.url;
  for (int tries = 1;; ++tries) {
    request.url = url;
    HttpResponse response = follow(request);
    const std::string origin = origin_of(request.url);
    const bool cut = response.failure == Failure::cut;
    if (request.sink && cut && response.status / 100 == 2) return response;
    const std::string code = response.header("x-error-code");
    const bool no_file =
        !request.sink && response.status == 404 && (code.empty() || code == "EntryNotFound");
    if (response.failure == Failure::none && (response.status < 400 || no_file)) return response;

    const std::int64_t wait_s = asked_wait_s(response).value_or(tries == 1 ? 1 : 2);
    if ((!cut && !is_busy(response)) || tries == kMostTries || wait_s > kLongestWaitS)
      throw refusal(response, origin);
    say_(fmt::format("{} {}; trying again in {} s", origin,
                     cut ? "closed the connection" : fmt::format("answered {}", response.status),
                     wait_s));
    std::this_thread::sleep_for(std::chrono::seconds(wait_s));
  }
}

std::string HubClient::reason_in(const HttpResponse& response) const {
  std::string text = response.header("x-error-message");
  for (std::size_t at = 0; !token_.empty() && (at = text.find(token_, at)) != std::string::npos;
       at += 3) {
    text.replace(at, token_.size(), "***");
  }
  return fmt::format("{}{}{}", response.status, text.empty() ? "" : ": ", quotable(text, 200));
}

std::string HubClient::access_advice(const HttpResponse& response) const {
  const std::string page = origin_ + "/" + id_;
  const std::string code = response.header("x-error-code");
  const std::string login = "set HF_TOKEN or run `hf auth login`";
  if (!token_.empty() && response.status == 401 && code != "RepoNotFound") {
    return fmt::format(
        "the Hub did not accept the token in {} ({}); make a new one at {}/settings/tokens, and if "
        "the model is gated accept its terms at {}",
        token_source_, reason_in(response), origin_, page);
  }
  if (code == "GatedRepo" && token_.empty())
    return fmt::format("it is gated; accept its terms at {}, then {}", page, login);
  if (code == "GatedRepo") {
    return fmt::format("it is gated, and the token in {} has no access; accept its terms at {}",
                       token_source_, page);
  }
  const std::string remedy =
      token_.empty() ? login : fmt::format("give the token in {} access", token_source_);
  if (response.status == 403) {
    return fmt::format(
        "access to {} is refused ({}); if it is gated, accept its terms there and {}", page,
        reason_in(response), remedy);
  }
  // The Hub does not tell a private model from none.
  return fmt::format("{} was not found ({}); check the spelling, and if it is private or gated, {}",
                     page, response.status, remedy);
}

HubError HubClient::refusal(const HttpResponse& response, const std::string& origin) const {
  if (response.failure == Failure::certificate) {
    return HubError(fmt::format("the certificate of {} is not trusted ({}); behind a proxy that "
                                "signs its own, name the site's certificates in SSL_CERT_FILE",
                                origin, quotable(response.failure_text)),
                    true);
  }
  if (response.failure != Failure::none) {
    return HubError(
        fmt::format("cannot reach {} ({}). Set HTTPS_PROXY if the site has a proxy, or on a node "
                    "with internet and the same HF_HOME run: parorch fetch {}",
                    origin, quotable(response.failure_text), id_),
        true);
  }
  if (response.status == 429) {
    const auto wait_s = asked_wait_s(response);
    return HubError(fmt::format("{} is limiting the rate of requests (429); try again in {}{}",
                                origin, wait_s ? fmt::format("{} s", *wait_s) : "a few minutes",
                                token_.empty() ? ", or set HF_TOKEN for a higher limit" : ""));
  }
  if (response.header("x-error-code") == "RevisionNotFound") {
    return HubError(fmt::format("the Hub no longer has the commit that is cached; delete {}",
                                CachedModel(id_).ref().string()));
  }
  if (origin == origin_ &&
      (response.status == 401 || response.status == 403 || response.status == 404)) {
    return HubError(access_advice(response));
  }
  return HubError(fmt::format("{} answered {}; try again later", origin, reason_in(response)));
}

RemoteFile HubClient::look_up(const std::string& revision, const std::string& name) {
  const HttpResponse response =
      ask({.url = url_of(revision, name), .stall_s = timeout_s("HF_HUB_ETAG_TIMEOUT")});
  RemoteFile file{.name = name};
  if (response.status == 404) {
    const bool certain = response.header("x-error-code") == "EntryNotFound";
    if (!certain && name == kConfigFile) throw HubError(access_advice(response));
    file.state = certain ? RemoteFile::State::absent : RemoteFile::State::not_served;
    return file;
  }
  file.commit = revision == "main" ? response.header("x-repo-commit") : revision;
  file.etag = etag_in(response);
  file.size = response.number("x-linked-size");
  if (!file.size && response.location.empty()) file.size = response.number("content-length");
  if (file.commit.empty() || file.etag.empty()) {
    throw HubError(
        fmt::format("{} does not answer as a Hub does, with a commit and an ETag; check "
                    "HF_ENDPOINT and the proxy",
                    origin_));
  }
  for (const std::string& part : {file.commit, file.etag}) {
    if (stays_inside(part) && part.find('/') == std::string::npos) continue;
    throw HubError(fmt::format("{} would put {} outside its folder in the cache; check HF_ENDPOINT",
                               origin_, name));
  }
  return file;
}

std::optional<std::string> HubClient::read(const RemoteFile& file, std::int64_t first_byte,
                                           const BodySink& sink) {
  const HttpResponse response = ask({.url = url_of(file.commit, file.name),
                                     .first_byte = first_byte,
                                     .stall_s = timeout_s("HF_HUB_DOWNLOAD_TIMEOUT"),
                                     .sink = sink});
  if (response.failure == Failure::none) return std::nullopt;
  return quotable(response.failure_text);
}

}  // namespace parorch
