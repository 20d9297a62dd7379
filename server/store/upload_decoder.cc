#include "server/store/upload_decoder.h"

#include "core/path.h"
#include "core/status.h"
#include "core/text.h"
#include "transport/messages/values.h"

namespace sluice {
namespace {

absl::Status CheckWriter(const v1::Writer& writer) {
  if (writer.index() < writer.count() && writer.count() <= kMostWriters) return absl::OkStatus();
  return InvalidArgument("there is no writer ", writer.index(), " of ", writer.count(),
                         "; they count from 0, and at most ", kMostWriters, " publish together");
}

absl::Status CheckPublishedVariable(const v1::Placement& variable) {
  RETURN_IF_ERROR(CheckPath(variable.shape().name()));
  RETURN_IF_ERROR(CheckPath(PublishedName(variable)));
  return ElementBytes(variable.shape()).status();
}

absl::StatusOr<StageCommand::Within> DecodeWithin(const v1::Stage::Piece& piece,
                                                  const Variable& value) {
  const auto* tensor = std::get_if<LoDTensor>(&value);
  if (tensor == nullptr || piece.part().kind() != v1::Value::LOD_TENSOR)
    return InvalidArgument("only a tensor comes in pieces");
  RETURN_IF_ERROR(ElementBytes(piece.part()).status());
  StageCommand::Within within = {static_cast<DType>(piece.part().dtype()), DimsOf(piece.part()),
                                 DecodeBox(piece.box())};
  RETURN_IF_ERROR(CheckBox(within.box, within.dims));
  if (piece.has_checksum()) {
    within.checksum = piece.checksum();
  } else if (tensor->dtype() != within.dtype || tensor->dims() != within.box.dims) {
    return InvalidArgument("the piece does not fit its slice ", within.box.ToString());
  }
  return within;
}

}  // namespace

absl::StatusOr<Command> DecodeStage(const v1::Stage& stage, std::vector<NamedVariable> values) {
  if (stage.upload() == 0) return InvalidArgument("an upload needs an id");
  if (!stage.pieces().empty() && stage.pieces_size() != values.size())
    return InvalidArgument("each value needs a piece, or none");
  StageCommand command = {.upload = stage.upload(),
                          .subject = stage.subject(),
                          .version = stage.version(),
                          .base = stage.base(),
                          .home = stage.home(),
                          .copy_of = stage.copy_of()};
  if (stage.has_writer()) RETURN_IF_ERROR(CheckWriter(command.writer.emplace(stage.writer())));
  command.pieces.reserve(values.size());
  for (int i = 0; i < values.size(); ++i) {
    StageCommand::Piece& piece = command.pieces.emplace_back();
    piece.variable = std::move(values[i]);
    if (stage.pieces().empty() || !stage.pieces(i).has_part()) continue;
    absl::StatusOr<StageCommand::Within> within =
        DecodeWithin(stage.pieces(i), piece.variable.value);
    RETURN_IF_ERROR(Annotate(within.status(), Quote(piece.variable.name)));
    piece.within = *std::move(within);
  }
  return command;
}

absl::StatusOr<Command> DecodeJoin(v1::Join& join) {
  RETURN_IF_ERROR(CheckPath(join.scope()));
  RETURN_IF_ERROR(CheckWriter(join.writer()));
  if (!v1::Join::Phase_IsValid(join.phase()))
    return Unimplemented("this server does not know the request; upgrade it");
  for (const v1::Join::Offer& offer : join.offers())
    RETURN_IF_ERROR(CheckPublishedVariable(offer.placement()));
  return JoinCommand{std::move(join)};
}

absl::StatusOr<Command> DecodePublish(v1::Publish& publish) {
  RETURN_IF_ERROR(CheckPath(publish.scope()));
  for (const v1::Placement& variable : publish.staged())
    RETURN_IF_ERROR(CheckPublishedVariable(variable));
  RETURN_IF_ERROR(CheckKeep(publish.keep()));
  return PublishCommand{publish.scope(), publish.version(), std::move(*publish.mutable_staged()),
                        std::move(*publish.mutable_saved()),
                        publish.has_keep() ? std::optional(publish.keep()) : std::nullopt};
}

FetchCommand DecodeFetch(const v1::Fetch& fetch) {
  FetchCommand command{.since = fetch.since(), .base = fetch.base()};
  command.parts.reserve(fetch.parts_size());
  for (const auto& part : fetch.parts()) {
    command.parts.push_back({part.name(), part.upload(),
                             part.has_box() ? std::optional(DecodeBox(part.box())) : std::nullopt});
  }
  return command;
}

}  // namespace sluice
