#pragma once

#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "core/status.h"
#include "core/text.h"

namespace sluice {

// The variables that a user has chosen, by their names or by scopes above them. No names choose
// all.
class NameFilter {
 public:
  explicit NameFilter(const std::vector<std::string>& names) {
    for (const std::string& name : names) {
      used_[name.substr(0, name.size() - name.ends_with('/'))] = false;
    }
  }

  bool Takes(std::string_view name) {
    bool taken = used_.empty();
    for (size_t end = name.size(); end != name.npos && end > 0; end = name.rfind('/', end - 1)) {
      if (const auto found = used_.find(name.substr(0, end)); found != used_.end()) {
        taken = found->second = true;
      }
    }
    return taken;
  }

  // Fails if one of the names has chosen nothing.
  absl::Status CheckAllFound() const {
    for (const auto& [name, used] : used_) {
      if (!used) return NotFound("there is no variable or scope ", Quote(name));
    }
    return absl::OkStatus();
  }

 private:
  std::map<std::string, bool, std::less<>> used_;
};

}  // namespace sluice
