#pragma once

#include "server/command.h"

// The parts of DecodeCommand for the requests that stage, publish and fetch parts.
namespace sluice {

absl::StatusOr<Command> DecodeStage(const v1::Stage& stage, std::vector<NamedVariable> values);
absl::StatusOr<Command> DecodeJoin(v1::Join& join);
absl::StatusOr<Command> DecodePublish(v1::Publish& publish);
FetchCommand DecodeFetch(const v1::Fetch& fetch);

}  // namespace sluice
