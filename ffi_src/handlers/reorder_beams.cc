#include "kernels/beams/reorder_beams.h"

#include <limits>

#include "handlers/call.h"

namespace jaxdecode {
namespace {

SlotBound Bound(const Buffer& bound) {
  return {bound.rows<const int32_t>(), bound.core_size() > 1};
}

// `time` is the time axis within the core [beams, ...], or 0 if the core has none.
ReorderLeaf Describe(const Buffer& in, const Buffer& out, int64_t time, const ReorderArgs& args) {
  ReorderLeaf leaf{};
  leaf.in = static_cast<const char*>(in.rows<const void>().data);
  leaf.out = static_cast<char*>(out.rows<void>().data);
  leaf.beam_bytes = leaf.slot_bytes = in.core_size() / args.beams * in.element_bytes();
  leaf.segments = leaf.slots = 1;
  leaf.timed = time > 0 || args.slots;
  if (args.slots) {
    leaf.slots = args.slots.map.count;
    leaf.slot_stride = leaf.beam_bytes * args.beams * args.slots.map.repeat;
  } else if (time > 0) {
    if (in.core()[time] > std::numeric_limits<int32_t>::max()) {
      throw std::invalid_argument("more than 2^31 - 1 slots");
    }
    for (int64_t axis = 1; axis < time; ++axis) leaf.segments *= in.core()[axis];
    leaf.slots = static_cast<int>(in.core()[time]);
    leaf.slot_bytes = leaf.slot_stride = leaf.beam_bytes / leaf.segments / leaf.slots;
  }
  return leaf;
}

cudaError_t ReorderBeams(const Call& call) {
  const Buffer parents = call.operand("parents");
  if (parents.core_size() > kMaxReorderBeams) throw std::invalid_argument("too many beams");
  const ReorderArgs args{call.rows(),
                         static_cast<int>(parents.core_size()),
                         parents.rows<const int32_t>(),
                         Bound(call.operand("start")),
                         Bound(call.operand("stop")),
                         call.operand("slots").rows<const int32_t>()};
  std::vector<ReorderLeaf> leaves;
  for (size_t i = 0; i < call.num_results(); ++i) {
    const std::string number = std::to_string(i);
    leaves.push_back(Describe(call.operand("leaf" + number), call.result(i),
                              call.attribute("time" + number), args));
  }
  return LaunchReorder(args, leaves, call.stream());
}

const bool registered = Register<ReorderBeams>("reorder_beams");

}  // namespace
}  // namespace jaxdecode
