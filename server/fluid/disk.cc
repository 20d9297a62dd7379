#include "server/fluid/disk.h"

#include <unistd.h>

#include <filesystem>

#include "core/log.h"
#include "core/status.h"
#include "core/text.h"
#include "serde/files/file_io.h"
#include "serde/files/tensor_file.h"

namespace sluice::fluid {
namespace {

namespace fs = std::filesystem;

// No client has this id.
constexpr uint64_t kProfileOwner = 0;

absl::Status CreateFolderOf(const fs::path& file) {
  std::error_code error;
  fs::create_directories(file.parent_path(), error);
  if (!error) return absl::OkStatus();
  return FailedPrecondition("cannot create ", file.parent_path(), ": ", error.message());
}

absl::Status WriteTrace(const fs::path& file, std::vector<TraceSpan> spans) {
  const std::string json = ToChromeJson({{"pserver", std::move(spans)}});
  RETURN_IF_ERROR(CreateFolderOf(file));
  return files::ReplaceFile(
      file, {LoDTensor::FromVector(std::vector<uint8_t>(json.begin(), json.end())).buffer()});
}

}  // namespace

absl::StatusOr<std::string> Disk::Confine(const std::string& path) const {
  if (options_.checkpoint_dir.empty()) {
    return FailedPrecondition("this server saves nothing; start it with --checkpoint-dir");
  }
  std::error_code error;
  fs::path root = fs::absolute(options_.checkpoint_dir, error);
  if (!error) root = fs::weakly_canonical(root, error);
  // Links are resolved, and an absolute path replaces the root.
  const fs::path file = error ? "" : fs::weakly_canonical((root / path).lexically_normal(), error);
  if (error) return InvalidArgument("cannot save to ", Quote(path), ": ", error.message());
  const fs::path inside = file.lexically_relative(root);
  if (inside.empty() || inside == "." || *inside.begin() == ".." || !file.has_filename() ||
      path.find('\0') != std::string::npos) {
    return PermissionDenied(Quote(path), " is not a file inside the server's --checkpoint-dir");
  }
  return file.string();
}

void Disk::Save(std::string path, NamedVariable variable, StatusCallback done) {
  Submit([path = std::move(path), variable = std::move(variable), done = std::move(done)] {
    const absl::Status folder = CreateFolderOf(path);
    done(folder.ok() ? WriteTensorFile(path, {variable}, FileFormat::kPaddle) : folder);
  });
}

void Disk::StartTrace() {
  if (!options_.trace_dir.empty()) {
    if (recorder_.Lease(kProfileOwner, absl::InfiniteDuration())) tracing_ = true;
  } else if (!warned_.exchange(true)) {
    // An error would end the trainer.
    LogWarning("a client asked for a trace; start the server with --trace-dir to allow that");
  }
}

void Disk::StopTrace() {
  if (!tracing_.exchange(false)) return;
  const fs::path file = fs::path(options_.trace_dir) /
                        Cat("pserver-", getpid(), "-", absl::ToUnixMicros(absl::Now()), ".json");
  Submit([file, spans = recorder_.Take()]() mutable {
    const absl::Status status = WriteTrace(file, std::move(spans));
    status.ok() ? LogInfo(Cat("wrote the trace ", file))
                : LogWarning(Cat("the trace ", file, ": ", status.message()));
  });
  recorder_.Release();
}

void Disk::Submit(std::function<void()> task) {
  MutexLock lock(mutex_);
  if (writer_ == nullptr) writer_ = std::make_unique<ThreadPool>(1);
  writer_->Submit(std::move(task));
}

}  // namespace sluice::fluid
