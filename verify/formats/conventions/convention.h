// The ways in which other projects' kernels spell the same operator. Each setting is independent, and the
// first value of each is the operators' own. See docs/conventions.md.
#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace fla_verify {

struct ConventionSetting {
  struct Value {
    std::string name, meaning;
  };

  std::string key;
  std::vector<Value> values;
  bool numeric = false;  // it takes any number between 0 and 1, and `values` are the common ones
};

struct ConventionPreset {
  std::string name;
  std::string settings;
  std::string source;  // the project, the revision and the function that it was read from
};

const std::vector<ConventionSetting>& convention_settings();
const std::vector<ConventionPreset>& convention_presets();

// As settings spell it: "1e-6".
std::string number_text(double number);

class Convention {
 public:
  Convention() = default;

  // A preset's name, KEY=VALUE settings, or the one followed by the others, separated by commas or spaces.
  // Throws InputError.
  static Convention parse(std::string_view text);

  bool has(std::string_view setting) const;       // as in has("state=vk"); false for a default
  std::string value(std::string_view key) const;  // as in value("state"), which is "kv" by default
  Convention with(std::string_view setting) const;
  bool standard() const { return settings_.empty(); }
  int size() const { return static_cast<int>(settings_.size()); }

  std::string text() const;         // the settings that are not defaults: "state=vk,heads=tiled"
  std::string description() const;  // the same, with the name and source of its preset

  // This one with one setting changed, in every way that makes sense.
  std::vector<Convention> neighbours() const;

  bool operator==(const Convention& other) const { return settings_ == other.settings_; }

 private:
  void set(std::string_view word);
  bool contradictory() const;

  std::vector<std::string> settings_;  // sorted as convention_settings()
  const ConventionPreset* preset_ = nullptr;
};

}  // namespace fla_verify
