#include "orchestrator/fetch/http.hpp"

#include <curl/curl.h>
#include <fmt/format.h>

#include <array>
#include <filesystem>

#include "common/base/parse_number.hpp"
#include "common/base/words.hpp"
#include "common/hub/cache.hpp"

namespace parorch {
namespace {

/// Long enough for a second name server, and short for a node whose firewall drops packets.
constexpr long kConnectS = 8;

struct Transfer {
  const HttpRequest& request;
  CURL* curl;
  HttpResponse response;
  std::exception_ptr thrown;
};

std::size_t take_header(char* data, std::size_t /*size*/, std::size_t count, Transfer* transfer) {
  const std::string_view line(data, count);
  HttpResponse& response = transfer->response;
  if (line.starts_with("HTTP/")) response.headers.clear();
  const std::size_t colon = line.find(':');
  if (colon == std::string_view::npos) return count;
  std::string value(line.substr(colon + 1));
  value.erase(value.find_last_not_of(" \t\r\n") + 1);
  value.erase(0, value.find_first_not_of(" \t"));
  response.headers[lower_case(line.substr(0, colon))] = value;
  return count;
}

std::size_t take_body(char* data, std::size_t /*size*/, std::size_t count, Transfer* transfer) {
  HttpResponse& response = transfer->response;
  curl_easy_getinfo(transfer->curl, CURLINFO_RESPONSE_CODE, &response.status);
  try {
    if (response.status / 100 == 2) transfer->request.sink(response, {data, count});
    return count;
  } catch (...) {
    transfer->thrown = std::current_exception();
    return 0;
  }
}

/// An installed tree brings its libcurl along, whose built-in place for certificates is that of the
/// system where it was built.
std::optional<std::string> certificate_file() {
  if (auto file = first_variable({"SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE"}))
    return file;
  for (const char* file : {"/etc/ssl/certs/ca-certificates.crt", "/etc/pki/tls/certs/ca-bundle.crt",
                           "/etc/ssl/ca-bundle.pem"}) {
    if (std::error_code ignored; std::filesystem::exists(file, ignored)) return file;
  }
  return std::nullopt;
}

void set_up_connection(CURL* curl, const HttpRequest& request) {
  curl_easy_setopt(curl, CURLOPT_URL, request.url.c_str());
  curl_easy_setopt(curl, CURLOPT_USERAGENT, "parorch");
  curl_easy_setopt(curl, CURLOPT_CONNECTTIMEOUT, kConnectS);
  curl_easy_setopt(curl, CURLOPT_LOW_SPEED_LIMIT, 1L);
  curl_easy_setopt(curl, CURLOPT_LOW_SPEED_TIME, request.stall_s);
  curl_easy_setopt(curl, CURLOPT_BUFFERSIZE, 512L * 1024);
  curl_easy_setopt(curl, CURLOPT_SUPPRESS_CONNECT_HEADERS, 1L);
#if CURL_AT_LEAST_VERSION(7, 87, 0)
  // Or a name server that never answers is waited for beyond the timeout.
  curl_easy_setopt(curl, CURLOPT_QUICK_EXIT, 1L);
#endif
  if (const auto file = certificate_file()) curl_easy_setopt(curl, CURLOPT_CAINFO, file->c_str());
  if (const auto folder = first_variable({"SSL_CERT_DIR"}))
    curl_easy_setopt(curl, CURLOPT_CAPATH, folder->c_str());
}

HttpResponse::Failure failure_of(CURLcode code, CURL* curl) {
  using enum HttpResponse::Failure;
  if (code == CURLE_OK) return none;
  if (code == CURLE_PEER_FAILED_VERIFICATION || code == CURLE_SSL_CACERT_BADFILE)
    return certificate;
  // A connection that closes without an answer may be mended by another try; silence is not.
  long status = 0;
  long tunnel = 0;
  curl_easy_getinfo(curl, CURLINFO_RESPONSE_CODE, &status);
  curl_easy_getinfo(curl, CURLINFO_HTTP_CONNECTCODE, &tunnel);
  const bool closed =
      code == CURLE_GOT_NOTHING || code == CURLE_RECV_ERROR || code == CURLE_SEND_ERROR;
  return status != 0 || (closed && tunnel < 300) ? cut : unreachable;
}

}  // namespace

std::string HttpResponse::header(const std::string& name) const {
  const auto found = headers.find(name);
  return found == headers.end() ? "" : found->second;
}

std::optional<std::int64_t> HttpResponse::number(const std::string& name) const {
  const auto value = parse_number<std::int64_t>(header(name));
  return value >= 0 ? value : std::nullopt;
}

HttpClient::HttpClient() : curl_(curl_easy_init(), curl_easy_cleanup) {
  if (!curl_) throw std::runtime_error("libcurl does not start");
}

HttpResponse HttpClient::send(const HttpRequest& request) {
  CURL* curl = curl_.get();
  curl_easy_reset(curl);
  set_up_connection(curl, request);
  std::unique_ptr<curl_slist, void (*)(curl_slist*)> headers(nullptr, curl_slist_free_all);
  const auto add_header = [&](const std::string& line) {
    headers.reset(curl_slist_append(headers.release(), line.c_str()));
  };
  // Sizes, ranges and checksums are all of the file as it is stored.
  add_header("Accept-Encoding: identity");
  if (!request.token.empty()) add_header("Authorization: Bearer " + request.token);
  if (request.first_byte > 0) add_header(fmt::format("Range: bytes={}-", request.first_byte));
  Transfer transfer{request, curl};
  std::array<char, CURL_ERROR_SIZE> error{};
  curl_easy_setopt(curl, CURLOPT_HTTPHEADER, headers.get());
  curl_easy_setopt(curl, CURLOPT_NOBODY, request.sink ? 0L : 1L);
  curl_easy_setopt(curl, CURLOPT_ERRORBUFFER, error.data());
  curl_easy_setopt(curl, CURLOPT_HEADERFUNCTION, take_header);
  curl_easy_setopt(curl, CURLOPT_HEADERDATA, &transfer);
  curl_easy_setopt(curl, CURLOPT_WRITEFUNCTION, take_body);
  curl_easy_setopt(curl, CURLOPT_WRITEDATA, &transfer);

  const CURLcode code = curl_easy_perform(curl);
  curl_easy_setopt(curl, CURLOPT_ERRORBUFFER, nullptr);
  if (transfer.thrown) std::rethrow_exception(transfer.thrown);
  HttpResponse& response = transfer.response;
  curl_easy_getinfo(curl, CURLINFO_RESPONSE_CODE, &response.status);
  const char* location = nullptr;
  curl_easy_getinfo(curl, CURLINFO_REDIRECT_URL, &location);
  if (location != nullptr && code == CURLE_OK) response.location = location;
  response.failure = failure_of(code, curl);
  response.failure_text = error[0] != '\0' ? error.data() : curl_easy_strerror(code);
  return response;
}

std::string origin_of(const std::string& url) {
  const std::unique_ptr<CURLU, void (*)(CURLU*)> parsed(curl_url(), curl_url_cleanup);
  if (curl_url_set(parsed.get(), CURLUPART_URL, url.c_str(), 0) != CURLUE_OK) return "";
  const auto part = [&](CURLUPart which, unsigned flags) {
    char* text = nullptr;
    curl_url_get(parsed.get(), which, &text, flags);
    const std::unique_ptr<char, void (*)(void*)> owned(text, curl_free);
    return lower_case(text != nullptr ? text : "");
  };
  const std::string scheme = part(CURLUPART_SCHEME, 0);
  if (scheme != "http" && scheme != "https") return "";
  const std::string port = part(CURLUPART_PORT, CURLU_NO_DEFAULT_PORT);
  return scheme + "://" + part(CURLUPART_HOST, 0) + (port.empty() ? "" : ":" + port);
}

std::string escaped_path(const std::string& path) {
  std::vector<std::string> parts = split(path, '/');
  for (std::string& part : parts) {
    const std::unique_ptr<char, void (*)(void*)> escaped(
        curl_easy_escape(nullptr, part.c_str(), static_cast<int>(part.size())), curl_free);
    part = escaped.get();
  }
  return joined(parts, "/");
}

}  // namespace parorch
