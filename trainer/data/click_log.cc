#include "trainer/data/click_log.h"

#include <array>
#include <cmath>

#include "absl/strings/str_cat.h"
#include "core/hash.h"
#include "core/status.h"

namespace sluice::data {
namespace {

// Returns a number in [0, 1) that looks random, but depends only on the arguments.
double UniformAt(uint64_t stream, uint64_t index) {
  return static_cast<double>(Mix(Mix(stream + 1) + index) >> 11) * 0x1p-53;
}

// A hidden trait of a user, an item or a site, from -1 to 1.
double TraitOf(uint64_t trait, uint64_t owner) { return 2 * UniformAt(~trait, owner) - 1; }

void AppendImpression(int64_t row, std::string& out) {
  constexpr std::array kDevices = {"phone", "tablet", "desktop"};
  uint64_t draws = 0;
  const auto draw = [&] { return UniformAt(row, draws++); };
  // Squaring makes a few ids common and most of them rare.
  const auto popular = [&](int count) {
    const double uniform = draw();
    return static_cast<int>(count * uniform * uniform);
  };
  const int user = popular(1000);
  const int item = popular(400);
  const int site = popular(20);
  const int device = static_cast<int>(draw() * kDevices.size());
  const int hour = static_cast<int>(draw() * 24);
  const int position = 1 + popular(10);
  const int price = 1 + popular(200);
  const double logit = -0.6 + 1.2 * TraitOf(0, user) + 1.6 * TraitOf(1, item) + TraitOf(2, site) +
                       1.5 * TraitOf(3, site) * (device - 1) + (hour >= 18 ? 0.8 : 0) -
                       0.2 * (position - 1) - 0.006 * price * device;
  const bool clicked = draw() < 1 / (1 + std::exp(-1.5 * logit));
  absl::StrAppend(&out, "u", user, ",i", item, ",s", site, ",", kDevices[device], ",", hour, ",",
                  position, ",", price, clicked ? ",1\n" : ",0\n");
}

}  // namespace

std::string GenerateClickLog(int64_t first, int64_t rows) {
  std::string text = "user,item,site,device,hour,position,price,clicked\n";
  for (int64_t row = first; row < first + rows; ++row) AppendImpression(row, text);
  return text;
}

absl::StatusOr<ClickLog> OpenClickLog(int64_t train_rows, int64_t test_rows) {
  ASSIGN_OR_RETURN(Dataset train,
                   Dataset::Parse("generated click log", GenerateClickLog(0, train_rows)));
  ASSIGN_OR_RETURN(Dataset test, Dataset::ParseLike(train.schema(), "generated test clicks",
                                                    GenerateClickLog(train_rows, test_rows)));
  return ClickLog{std::move(train), std::move(test)};
}

}  // namespace sluice::data
