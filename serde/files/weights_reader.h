#pragma once

#include <string>
#include <vector>

#include "absl/functional/function_ref.h"
#include "serde/files/tensor_file.h"

namespace sluice {

// Reads what WriteWeights wrote, or any safetensors or .npz file. It holds a table only a batch at
// a time.
class WeightsReader {
 public:
  struct Entry {
    enum class Role {
      // Finite float32 rows with distinct ids.
      kTable,
      // Finite float32 values.
      kParameter,
      kStored,
    };

    std::string name;
    Role role = Role::kStored;
    TensorRecord values;
    std::optional<TensorRecord> ids;
  };

  // Checks all that `names` choose, as NameFilter does. Errors name the file.
  static absl::StatusOr<WeightsReader> Open(const std::string& path,
                                            const std::vector<std::string>& names);

  // Sorted by name.
  const std::vector<Entry>& entries() const { return entries_; }
  std::optional<LoDTensor> metadata() const { return file_.metadata(); }

  // The result is read-only.
  absl::StatusOr<Variable> ReadWhole(const Entry& entry) const;
  // Passes a table's rows to `use` in the order of the file. It must not keep them.
  absl::Status ReadBatches(const Entry& table,
                           absl::FunctionRef<absl::Status(const SelectedRows&)> use) const;

 private:
  explicit WeightsReader(TensorFile file) : file_(std::move(file)) {}

  absl::Status FindEntries(const std::vector<std::string>& names);
  absl::Status ChooseRole(Entry& entry) const;
  absl::Status CheckTable(const Entry& table) const;
  absl::StatusOr<LoDTensor> ViewTensor(const TensorRecord& record) const;

  TensorFile file_;
  std::vector<Entry> entries_;
};

}  // namespace sluice
