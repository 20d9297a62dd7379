#include "core/path.h"

#include "core/control_characters.h"
#include "core/status.h"
#include "core/text.h"

namespace sluice {

absl::Status CheckPath(std::string_view path) {
  if (path.empty()) return InvalidArgument("the name is empty");
  if (path.size() > kMaxPathBytes) {
    return InvalidArgument("name ", Quote(path), " has ", path.size(), " bytes; the limit is ",
                           kMaxPathBytes);
  }
  if (!IsUtf8(path)) return InvalidArgument("name ", Quote(path), " is not UTF-8");
  if (HasControlCharacter(path)) {
    return InvalidArgument("name ", Quote(path), " holds a control character");
  }
  size_t depth = 0;
  for (size_t i = 0; i < path.size(); ++i) {
    if (path[i] != '/') continue;
    if (i == 0 || i + 1 == path.size() || path[i - 1] == '/') {
      return InvalidArgument("name ", Quote(path), " has an empty part; write it as scope/name");
    }
    ++depth;
  }
  if (depth > kMaxScopeDepth) {
    return InvalidArgument("name ", Quote(path), " is ", depth, " scopes deep; the limit is ",
                           kMaxScopeDepth);
  }
  return absl::OkStatus();
}

bool MoveToParentScope(std::string& path) {
  const size_t last = path.rfind('/');
  if (last == std::string::npos) return false;
  const size_t begin = last == 0 ? 0 : path.rfind('/', last - 1) + 1;
  path.erase(begin, last + 1 - begin);
  return true;
}

}  // namespace sluice
