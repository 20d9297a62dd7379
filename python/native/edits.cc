#include "python/native/client.h"

namespace sluice::python {
namespace {

// Runs `read`, whose value becomes the call's result under that name.
template <typename Read>
Call StartRead(const ClientHandle& self, const std::string& name, Read read) {
  const Scope results;
  return self.Run(
      [results, name, read = std::move(read)](Client& client) {
        ASSIGN_OR_RETURN(Variable value, read(client));
        results.Set(name, std::move(value));
        return absl::OkStatus();
      },
      results);
}

// Returns the call, and a function that gives the cursor after it.
nb::tuple StartScan(const ClientHandle& self, const std::string& table, const ScanCursor& from) {
  auto cursor = std::make_shared<ScanCursor>(from);
  Call call =
      StartRead(self, table, [=](Client& client) { return client.ScanRows(table, *cursor); });
  return nb::make_tuple(std::move(call), nb::cpp_function([cursor] { return *cursor; }));
}

}  // namespace

void BindEdits(nb::class_<ClientHandle>& handle) {
  using Self = ClientHandle;
  handle
      .def("set_rows",
           [](const Self& self, const std::string& table, const LoDTensor& ids,
              const LoDTensor& values) {
             return self.Run([=](Client& client) { return client.SetRows(table, ids, values); });
           })
      .def("delete_rows",
           [](const Self& self, const std::string& table, const LoDTensor& ids) {
             return self.Run([=](Client& client) { return client.DeleteRows(table, ids); });
           })
      .def("has_rows",
           [](const Self& self, const std::string& table, const LoDTensor& ids) {
             return StartRead(self, table,
                              [=](Client& client) { return client.HasRows(table, ids); });
           })
      .def("scan_rows", &StartScan)
      .def("set_parameter",
           [](const Self& self, const std::string& name, const LoDTensor& value) {
             return self.Run([=](Client& client) { return client.SetParameter(name, value); });
           })
      .def("set_optimizer",
           [](const Self& self, const nb::dict& optimizer, const Names& names) {
             return self.Run([names, rule = OptimizerOf(optimizer)](Client& client) {
               return client.SetOptimizer(rule, names);
             });
           })
      .def("drop",
           [](const Self& self, const std::string& name) {
             return self.Run([name](Client& client) { return client.Drop(name); });
           })
      .def("export_weights",
           [](const Self& self, const std::string& path, const Names& names) {
             return StartListing(self,
                                 [=](Client& client) { return client.ExportWeights(path, names); });
           })
      .def("import_weights", [](const Self& self, const std::string& path, const Names& names) {
        return StartListing(self,
                            [=](Client& client) { return client.ImportWeights(path, names); });
      });
}

}  // namespace sluice::python
