#include "trainer/learn/starting_point.h"

#include <filesystem>

#include "absl/strings/str_join.h"
#include "core/status.h"
#include "trainer/data/click_log.h"
#include "trainer/learn/model_file.h"

namespace sluice::trainer {
namespace {

absl::StatusOr<Model> NewModel(const Options& options, const data::Schema& schema) {
  return InitialModel({.schema = schema,
                       .embedding_dim = options.embedding_dim.value_or(kDefaultEmbeddingDim),
                       .hidden = options.hidden.value_or(std::vector<int64_t>{64, 32}),
                       .seed = options.seed});
}

absl::Status CheckShapeFlags(const Options& options, const Architecture& earlier) {
  const auto misfit = [](const char* flag, const std::string& given, const std::string& fixed) {
    return FailedPrecondition(flag, " ", given, " does not fit the model, which has ", fixed,
                              "; leave the flag out, or train a new model");
  };
  if (options.embedding_dim && *options.embedding_dim != earlier.embedding_dim) {
    return misfit("--embedding-dim", Cat(*options.embedding_dim), Cat(earlier.embedding_dim));
  }
  if (options.hidden && *options.hidden != earlier.hidden) {
    return misfit("--hidden", absl::StrJoin(*options.hidden, ","),
                  earlier.hidden.empty() ? "none" : absl::StrJoin(earlier.hidden, ","));
  }
  return absl::OkStatus();
}

absl::StatusOr<StartingPoint> StartOnGeneratedData(const Options& options) {
  ASSIGN_OR_RETURN(data::ClickLog log, data::OpenClickLog());
  ASSIGN_OR_RETURN(Model model, NewModel(options, log.train.schema()));
  return StartingPoint{std::move(log.train), std::move(log.test), std::move(model)};
}

absl::StatusOr<StartingPoint> StartAnew(const Options& options) {
  ASSIGN_OR_RETURN(data::Dataset train, data::Dataset::Open(options.train, options.read));
  ASSIGN_OR_RETURN(Model model, NewModel(options, train.schema()));
  return StartingPoint{.train = std::move(train), .model = std::move(model)};
}

absl::StatusOr<StartingPoint> StartFromEarlier(const Options& options) {
  const std::string& path = options.start_from;
  std::error_code ignored;
  absl::StatusOr<Model> model =
      std::filesystem::is_directory(path, ignored) ? LoadCheckpointModel(path) : LoadModel(path);
  RETURN_IF_ERROR(Annotate(model.status(), "--start-from"));
  RETURN_IF_ERROR(Annotate(CheckShapeFlags(options, model->architecture), path));
  ASSIGN_OR_RETURN(data::Dataset train, data::Dataset::OpenLike(model->architecture.schema,
                                                                options.train, options.read));
  RETURN_IF_ERROR(Annotate(train.CheckFlagsFitSchema(options.read), path));
  std::string digest = Digest(*model);
  return StartingPoint{
      .train = std::move(train), .model = *std::move(model), .earlier_digest = std::move(digest)};
}

}  // namespace

absl::StatusOr<StartingPoint> StartingPoint::Open(const Options& options, bool scores) {
  if (options.train.empty()) return StartOnGeneratedData(options);
  ASSIGN_OR_RETURN(StartingPoint start,
                   options.start_from.empty() ? StartAnew(options) : StartFromEarlier(options));
  if (scores && !options.test.empty()) {
    ASSIGN_OR_RETURN(start.test,
                     data::Dataset::OpenLike(start.train.schema(), options.test, options.read));
  }
  return start;
}

}  // namespace sluice::trainer
