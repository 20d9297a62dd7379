#include "server/checkpoint/file_name.h"

#include <charconv>
#include <string_view>

#include "core/hash.h"
#include "core/status.h"

namespace sluice::checkpoint {
namespace {

// Takes `word` and the number after it from the front of `text`.
template <typename Number>
bool TakeField(std::string_view& text, std::string_view word, Number& number) {
  if (!text.starts_with(word)) return false;
  const auto [rest, error] =
      std::from_chars(text.data() + word.size(), text.data() + text.size(), number);
  if (error == std::errc()) text.remove_prefix(rest - text.data());
  return error == std::errc();
}

}  // namespace

std::optional<FileName> FileName::Parse(const std::string& text) {
  FileName name;
  std::string_view rest = text;
  if (!TakeField(rest, "run", name.run)) return std::nullopt;
  name.synchronous = TakeField(rest, "-step", name.number);
  if (name.synchronous) TakeField(rest, "-again", name.again);
  const bool parsed = (name.synchronous || TakeField(rest, "-save", name.number)) &&
                      TakeField(rest, "-server", name.server.index) &&
                      TakeField(rest, "of", name.server.count);
  const ServerIndex server = name.server;
  if (!parsed || server.index < 0 || server.index >= server.count || server.count > kShards ||
      name.ToString() != text) {
    return std::nullopt;
  }
  return name;
}

std::string FileName::ToString() const {
  return Cat("run", run, synchronous ? "-step" : "-save", number,
             again != 0 ? Cat("-again", again) : "", "-server", server.index, "of", server.count,
             ".ckpt");
}

std::string HiddenPrefix(int server_index) { return Cat(".server", server_index, '.'); }

}  // namespace sluice::checkpoint
