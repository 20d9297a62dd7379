#pragma once

#include "cmd/flags/flags.h"
#include "trainer/data/dataset.h"

namespace sluice::data {

inline void AddReadFlags(FlagSet& flags, ReadOptions* options) {
  flags.Choice("--format", &options->format,
               {{"auto", Format::kAuto},
                {"csv", Format::kCsv},
                {"tsv", Format::kCsv},
                {"libsvm", Format::kLibsvm}},
               "The format of the data files");
  flags.Add("--label", &options->label, "The label column's name, or index from 0 (default: last)");
  flags.Add("--positive", &options->positive,
            "The label value that counts as 1, or several as A,B");
  flags.Add("--negative", &options->negatives, "The label values that count as 0, if several");
  flags.Add("--categorical", &options->categorical, "Columns whose numbers are categories");
  flags.Add("--ignore", &options->ignore, "Columns to leave out");
  flags.Choice("--header", &options->header, {{"auto", std::nullopt}, {"yes", true}, {"no", false}},
               "Whether the first row holds column names");
  flags.Add("--delimiter", &options->delimiter, "One character, tab or space (default: detected)");
  flags.Add("--decimal", &options->decimal, "The decimal mark, . or , (default: detected)");
  flags.Choice(
      "--dates", &options->dates,
      {{"auto", DateOrder::kAuto}, {"dmy", DateOrder::kDayFirst}, {"mdy", DateOrder::kMonthFirst}},
      "How to read 01/02/2024");
  flags.Add("--encoding", &options->encoding, "The encoding of files with no byte-order mark");
}

}  // namespace sluice::data
