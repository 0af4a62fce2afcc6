// The config keys by subject, as the helps show them.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace parorch {

enum class KeyTopic : std::uint8_t {
  job,
  layout,
  script,
  timing,
  lora,
  experts,
  optimizer,
  offload,
  engine,
  processes,
};

struct TopicKeys {
  KeyTopic topic;
  std::string title;
  std::vector<std::string> keys;
};

/// Every key is in one, and those that most people need come first.
const std::vector<TopicKeys>& key_topics();

}  // namespace parorch
