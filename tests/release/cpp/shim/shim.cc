#include <grpcpp/grpcpp.h>
#include <grpcpp/impl/codegen/proto_utils.h>
#include <grpcpp/support/sync_stream.h>

#include <mutex>
#include <regex>

#include "client/status.h"
#include "connect.h"
#include "core/hash.h"
#include "server/checkpoint/export.h"
#include "tests/support/process.h"

namespace sluice {
namespace {

std::mutex noted_mutex;
std::vector<std::string> noted_servers;

absl::StatusOr<v1::ServerStatus> StatusOfServer(const std::vector<std::string>& servers,
                                                int index) {
  grpc::ChannelArguments arguments;
  arguments.SetInt(GRPC_ARG_ENABLE_HTTP_PROXY, 0);
  const auto channel =
      grpc::CreateCustomChannel(servers[index], grpc::InsecureChannelCredentials(), arguments);
  grpc::ClientContext context;
  context.set_deadline(std::chrono::system_clock::now() + std::chrono::seconds(60));
  const std::unique_ptr<grpc::ClientReaderWriter<v1::Frame, v1::Frame>> stream(
      grpc::internal::ClientReaderWriterFactory<v1::Frame, v1::Frame>::Create(
          channel.get(),
          {"/sluice.v1.ParameterServer/Session", grpc::internal::RpcMethod::BIDI_STREAMING},
          &context));
  v1::Frame frame;
  v1::Hello& hello = *frame.mutable_hello();
  hello.set_client(RandomId());
  hello.set_epoch(1);
  hello.set_server_index(index);
  hello.set_server_count(servers.size());
  hello.set_chunk_bytes(kMiB);
  if (stream->Write(frame) && stream->Read(&frame)) {
    frame.mutable_request()->set_call(1);
    frame.mutable_request()->mutable_get_status();
    stream->Write(frame);
    while (!frame.has_response() && stream->Read(&frame)) continue;
  }
  v1::Frame goodbye;
  goodbye.set_goodbye(true);
  stream->Write(goodbye);
  stream->WritesDone();
  const grpc::Status end = stream->Finish();
  if (frame.response().has_status()) return frame.response().status();
  return Unavailable("no status from ", servers[index], ": ", frame.response().error(),
                     end.error_message());
}

}  // namespace

absl::StatusOr<Client> test::ConnectAndNoteServers(ClientOptions options) {
  {
    const std::lock_guard lock(noted_mutex);
    noted_servers = options.servers;
  }
  return Client::Connect(std::move(options));
}

absl::StatusOr<std::vector<v1::ServerStatus>> FetchStatus(Client& client) {
  RETURN_IF_ERROR(client.List().status());
  const std::lock_guard lock(noted_mutex);
  std::vector<v1::ServerStatus> statuses(noted_servers.size());
  for (size_t i = 0; i < statuses.size(); ++i) {
    ASSIGN_OR_RETURN(statuses[i], StatusOfServer(noted_servers, i));
  }
  return statuses;
}

absl::StatusOr<CheckpointValues> ReadCheckpointValues(const std::string& dir) {
  const test::TempDir folder;
  const test::Finished run =
      test::RunProcess({test::Binary("sluice"), "export", folder / "w.safetensors",
                        "--checkpoint-dir", dir, "--json"});
  std::smatch match;
  const std::regex file(R"(read checkpoint (run\d+-(?:step(\d+))?\S+))");
  if (run.status != 0 || !std::regex_search(run.err, match, file)) return Internal(run.err);
  CheckpointValues values = {match[1], match[2].matched ? std::stoull(match[2]) : 0};
  const std::regex name(R"re("name":"([^"]*)")re");
  const std::regex part_of_another(R"(.*\.(ids|lod\d+))");
  for (std::sregex_iterator it(run.out.begin(), run.out.end(), name), end; it != end; ++it) {
    if (!std::regex_match(it->str(1), part_of_another)) values.variables.push_back(it->str(1));
  }
  return values;
}

}  // namespace sluice
