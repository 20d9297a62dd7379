#pragma once

#include <memory>
#include <vector>

#include "proto/replication.pb.h"
#include "sluice/variable.h"

namespace sluice {

// An entry of the journal with its values, which it shares with whoever else has them.
struct JournalRecord {
  v1::JournalEntry entry;
  std::vector<NamedVariable> values;
};

using RecordPtr = std::shared_ptr<const JournalRecord>;

}  // namespace sluice
