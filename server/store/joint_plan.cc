#include "server/store/joint_plan.h"

#include <map>
#include <set>

#include "core/status.h"
#include "core/text.h"
#include "transport/messages/values.h"

namespace sluice {
namespace {

struct OfferedVariable {
  const v1::Placement* placement = nullptr;
  size_t first_writer = 0;
  std::set<Box> boxes;
};

std::string DescribeOffer(const v1::Placement& variable) {
  const v1::Value& shape = variable.shape();
  if (shape.kind() == v1::Value::NCCL_ID) return "an NCCL id";
  return Cat(shape.kind() == v1::Value::SELECTED_ROWS ? "rows of " : "",
             FormatShape(static_cast<DType>(shape.dtype()), DimsOf(shape)),
             variable.parts() > 1 ? Cat(" in ", variable.parts(), " parts") : "",
             variable.asked().empty() ? "" : ", tied to " + Quote(shape.name()));
}

}  // namespace

absl::StatusOr<JointPlan> PlanJointVersion(std::span<const v1::Join* const> offers) {
  JointPlan plan;
  plan.skipped.resize(offers.size());
  std::map<std::string_view, OfferedVariable> by_name;
  for (size_t writer = 0; writer < offers.size(); ++writer) {
    for (int i = 0; i < offers[writer]->offers_size(); ++i) {
      const v1::Join::Offer& offer = offers[writer]->offers(i);
      const v1::Placement& placement = offer.placement();
      OfferedVariable& known =
          by_name.try_emplace(PublishedName(placement), OfferedVariable{&placement, writer})
              .first->second;
      if (known.placement->SerializeAsString() != placement.SerializeAsString()) {
        return InvalidArgument(Quote(PublishedName(placement)), " is ",
                               DescribeOffer(*known.placement), " for writer ", known.first_writer,
                               ", but ", DescribeOffer(placement), " for writer ", writer);
      }
      if (!known.boxes.insert(DecodeBox(offer.box())).second) plan.skipped[writer].push_back(i);
    }
  }
  if (by_name.empty()) return InvalidArgument("none of the writers has anything to publish");
  for (const auto& [name, variable] : by_name) {
    const v1::Placement& placement = *variable.placement;
    if (placement.shape().kind() != v1::Value::NCCL_ID) {
      RETURN_IF_ERROR(Annotate(
          CheckTiling({variable.boxes.begin(), variable.boxes.end()}, DimsOf(placement.shape())),
          Quote(name), " from ", offers.size(), " writers"));
    }
    *plan.variables.Add() = placement;
  }
  return plan;
}

}  // namespace sluice
