// Writes the wire fuzzer's first scripts, and changes scripts one field at a time.
#include "fuzz/wire_script.h"

#include <google/protobuf/text_format.h>

#include <algorithm>

#include "fuzz/harness.h"
#include "fuzz/mutate_message.h"
#include "proto/send_recv.pb.h"
#include "serde/fluid_names.h"
#include "server/fluid/service.h"
#include "transport/messages/values.h"

namespace sluice::fuzz {
namespace {

constexpr size_t kMaxFittedBytes = 512;

// Small whole numbers as int64, and so finite as floats.
void FitBytes(std::string& bytes, uint64_t size) {
  if (size > kMaxFittedBytes) return;
  while (bytes.size() < size) bytes.push_back(bytes.size() % 8 == 0 ? bytes.size() / 8 % 3 : 0);
  bytes.resize(size);
}

// Gives a frame as many bytes as its values need, so that it gets past the transport.
void FitPayload(v1::Frame& frame) {
  if (frame.chunk_of() != 0 || frame.message() != 0 || !frame.has_request()) return;
  uint64_t total = 0;
  const auto count = [&](int, size_t size, bool) {
    total += size;
    return Buffer();
  };
  if (AllocateBlobs(frame.request().values(), count).ok()) FitBytes(*frame.mutable_data(), total);
}

void FitPayload(sendrecv::VariableMessage& message) {
  v1::Value value;
  value.set_kind(static_cast<v1::Value::Kind>(message.type()));
  value.set_dtype(message.data_type());
  *value.mutable_dims() = message.dims();
  if (message.dims().empty() && message.type() != sendrecv::NCCL_ID) return;
  FitBytes(*message.mutable_serialized(), ElementBytes(value).value_or(0));
  if (message.type() == sendrecv::SELECTED_ROWS) {
    FitBytes(*message.mutable_rows(), static_cast<uint64_t>(message.dims(0)) * sizeof(int64_t));
  }
  message.set_lod_level(message.lod_size());
}

template <typename Message>
std::string FromText(const std::string& text) {
  Message message;
  Require(google::protobuf::TextFormat::ParseFromString(text, &message), text);
  FitPayload(message);
  return message.SerializeAsString();
}

std::string Event(EventKind kind, int who, std::string_view message) {
  return Cat(static_cast<char>(kind), static_cast<char>(who), message, kEventEnd);
}

std::string Frame(int client, const std::string& text, int lane = 0) {
  return Event(kFrame, lane * kScriptClients + client, FromText<v1::Frame>(text));
}

// The requests, from each of the clients in turn.
std::string Requests(const std::vector<int>& clients, const std::vector<std::string>& texts) {
  std::string events;
  int call = 0;
  for (const std::string& text : texts) {
    ++call;
    for (const int client : clients)
      events += Frame(client, Cat("request{call:", call, " ", text, "}"));
  }
  return events;
}

std::string Fluid(const std::string& method, const std::string& name,
                  const std::string& rest = "") {
  const std::vector<std::string> methods = FluidService::Methods();
  const auto index = std::find(methods.begin(), methods.end(), method) - methods.begin();
  return Event(kFluidCall, static_cast<int>(index) * kScriptClients,
               FromText<sendrecv::VariableMessage>(Cat("varname:'", name, "' ", rest)));
}

constexpr char kDense[] = "values{name:'w' dtype:5 dims:[3,2]}";
constexpr char kIds[] = "values{name:'emb' dtype:3 dims:[3] lod{offsets:[0,1,3]}}";
constexpr char kFluidDense[] = "data_type:FP32 dims:[2,3]";
constexpr char kFluidRows[] = "type:SELECTED_ROWS data_type:FP32 dims:[2,3] slr_height:2";

std::vector<std::string> StoreScripts() {
  const std::string staged = "staged{shape{name:'w' dtype:5 dims:[2,8]} parts:1 upload:2}";
  const std::string wide = "values{name:'w' dtype:5 dims:[2,8]}";
  const std::string piece = "pieces{part{dtype:5 dims:[2,8]} box{offsets:[0,0] dims:[2,8]}";
  const std::string offer =
      "offers{placement{shape{name:'w' dtype:5 dims:[2,8]} parts:1} box{offsets:[0,0]";
  const std::string join = "meet{ticket:1 join{job:'s' world:2 places:1 node:'w' gpus:'w'}}";
  return {
      Event(kScrape, 0, "GET /metrics?a=b HTTP/1.1\r\nHost: h\r\n\r\n"),
      Requests({2, 3}, {Cat("put{}", kDense, kIds, "values{name:'s/w' kind:NCCL_ID}"),
                        "get{names:['s/t/w','w'] min_version:1}", "list{}", "get_status{}",
                        "delete{name:'s' scope:true}", "get{names:'s' min_version:2}"}),
      Requests({2}, {"stage{upload:1 subject:'s/' version:1}" + wide,
                     "stage{upload:2 subject:'s/' version:2 base:1}" + wide,
                     "publish{scope:'s' version:1 " + staged + "}", "put{" + staged + "}",
                     "follow{scope:'s' min_version:1}", "fetch{parts{name:'w' upload:2} since:1}",
                     "settle{outcomes{subject:'s/' upload:2 commit:1}}", "list{scope:'s'}"}),
      Requests({2}, {"stage{upload:2 subject:'s/' version:1}" + wide,
                     "publish{scope:'s' version:1 keep:2 " + staged + "}",
                     "stage{upload:3 subject:'s/' version:2 base:2 " + piece + " checksum:1}}" +
                         "values{name:'w' dtype:20 dims:14}",
                     "stage{upload:4 subject:'s/' version:2 base:2 copy_of:2}",
                     "fetch{parts{name:'w' upload:4 box{offsets:[0,1] dims:[2,3]}} base:2}",
                     "follow{scope:'s' version:1}"}),
      Requests({2}, {"join{scope:'s' writer{count:2} " + offer + " dims:[2,8]}}}",
                     "join{scope:'s' writer{index:1 count:2} " + offer + " dims:[0,8]}}}",
                     "stage{upload:2 subject:'s/' writer{count:2} " + piece + "}}" + wide,
                     "stage{upload:2 subject:'s/' writer{index:1 count:2}}",
                     "join{phase:WATCH scope:'s' writer{count:2} upload:2}",
                     "join{phase:WITHDRAW scope:'s' writer{count:2} upload:2 code:3}"}),
      Requests({2}, {join, "meet{ticket:2 join{job:'s' rank:1 world:2 places:1}}",
                     "meet{ticket:1 fetch:'w'}", "meet{ticket:2 post{key:'w' value:'s'}}", join}) +
          Frame(2, "forget:[1,3] goodbye:true"),
      Frame(2, Cat("chunk_of:1 chunk_index:1 data:'", std::string(16, 'b'), "'"), 1) +
          Frame(
              2,
              "message:1 await_seal:true request{call:1 put{} values{name:'w' dtype:5 dims:20}}") +
          Frame(2, Cat("chunk_of:1 data:'", std::string(kScriptChunkBytes, 'a'), "'")) +
          Frame(2, "seal:1") + Frame(2, "abandon:1 heartbeat:true") +
          Frame(2, "hello{unfinished:1 server_count:2}") + Requests({2}, {"put{}"}),
      Fluid("GetMonomerVariable", "w") + Fluid("SendVariable", "w", kFluidRows) +
          Fluid("SendVariable", "ids", "data_type:INT64 dims:[3] lod{lod_data:[0,3]}") +
          Fluid("SendVariable", "s/w", "type:NCCL_ID") + Fluid("GetMonomerBarrier", "w") +
          Fluid("GetVariable", "ids", "out_varname:'s' profile:2")};
}

std::string TrainingScript(int optimizer) {
  const std::string rule =
      Cat("optimizer{kind:", optimizer, " lr:0.1 eps:1e-8 beta1:0.9 beta2:0.9 lr_power:-0.5}");
  const std::string rows = "values{name:'emb' kind:SELECTED_ROWS dtype:5 dims:[3,2]}";
  return Requests({0, 1},
                  {Cat("declare{name:'w' dims:[3,2] ", rule, "}", kDense),
                   Cat("declare{name:'emb' table{width:2 init_scale:1 admit_after:1} ", rule, "}"),
                   "resume{}", "resume{phase:ENTER run:1}",
                   Cat("ordered:true train{gradients:2 end_step:true samples:2 pull:'w' dtype:4}",
                       kDense, rows, kIds),
                   "set_learning_rate{lr:1 names:'w'}", "fetch{parts{name:'emb'}}", "checkpoint{}",
                   "get{names:['w','emb']}", "finish{}", "await_trainers{}"});
}

std::string FluidTrainingScript() {
  return Event(kConfig, 0,
               Cat(R"(
      [optimizers.plain]
      type = "adam"
      lr = 0.5
      [[variables]]
      name = "w"
      file = ")",
                   kConfigTensorFile, R"("
      tensor = "w"
      rows = [0, 2]
      optimizer = "plain"
      [[variables]]
      name = "w@RATES"
      dims = [2]
      value = 0.1
      [[tables]]
      name = "emb"
      width = 3
      optimizer = { type = "adagrad", row_wise = true }
      max_bytes = 1_000_000
      when_full = "evict")")) +
         Fluid("PrefetchVariable", "ids", "data_type:INT64 dims:[2,1] table_name:'emb'") +
         Fluid("SendVariable", "w@GRAD", kFluidDense) +
         Fluid("SendVariable", "w.delta", kFluidRows) +
         Fluid("SendVariable", "emb@GRAD.trainer_0", kFluidRows) +
         Fluid("DistributeNotify", fluid::kStepCounter, "data_type:INT64 dims:[1]") +
         Fluid("SendVariable", fluid::kBatchBarrier) + Fluid("GetVariable", "w", "table_name:'w'") +
         Fluid("GetVariable", fluid::kFetchBarrier) + Fluid("CheckpointNotify", "emb") +
         Fluid("GetVariableNoBarrier", Cat("w", fluid::kWithoutBarrier)) +
         Fluid("SendVariable", fluid::kComplete);
}

template <typename Message>
void MutateEvent(std::string& event, std::minstd_rand& random) {
  Message message;
  if (!message.ParseFromString(event.substr(2))) message.Clear();
  MutateMessage(message, random);
  FitPayload(message);
  event = event.substr(0, 2) + message.SerializeAsString();
}

}  // namespace

// Changes one event, or a copy of it in another place, or drops it.
std::string MutateInput(std::string_view script, std::minstd_rand& random) {
  std::string mutated(1, static_cast<char>(TakeByte(script)));
  std::vector<std::string> events;
  while (!script.empty()) events.emplace_back(TakeUntil(script, kEventEnd));
  if (events.empty()) return mutated;
  auto event = events.begin() + random() % events.size();
  if (random() % 8 == 0) event = events.insert(events.begin() + random() % events.size(), *event);
  if (event->size() < 2 || random() % 16 == 0) {
    events.erase(event);
  } else if (static_cast<uint8_t>(event->front()) % kEventKinds == kFrame) {
    MutateEvent<v1::Frame>(*event, random);
  } else if (static_cast<uint8_t>(event->front()) % kEventKinds == kFluidCall) {
    MutateEvent<sendrecv::VariableMessage>(*event, random);
  }
  for (const std::string& kept : events) mutated.append(kept).append(kEventEnd);
  return mutated;
}

std::vector<std::string> Seeds() {
  std::vector<std::string> seeds;
  for (const std::string& script : StoreScripts()) seeds.push_back('\0' + script);
  for (char set_up = 1; set_up < kServerSetUps; ++set_up) {
    seeds.push_back(set_up + TrainingScript(set_up % v1::Optimizer::Kind_ARRAYSIZE));
    seeds.push_back(set_up + FluidTrainingScript());
  }
  return seeds;
}

}  // namespace sluice::fuzz
