#include "kernels/copies/spread.h"

#include "handlers/call.h"

namespace jaxdecode {
namespace {

cudaError_t Spread(const Call& call) {
  const Buffer x = call.operand("x"), out = call.result(0);
  SpreadArgs args = WholeRows(call.rows(), x.element_bytes(), x.rows<const void>(), x.core_size(),
                              out.rows<void>(), out.core()[0]);
  args.copies = call.attribute("copies");
  args.width = out.core_size() / args.beams;
  args.fill = call.operand("fill").rows<const void>();
  return LaunchSpread(args, call.stream());
}

cudaError_t BroadcastFirstBeam(const Call& call) {
  const Buffer x = call.operand("x");
  const int64_t beams = x.core()[0];
  return LaunchSpread(WholeRows(call.rows(), x.element_bytes(), x.rows<const void>(),
                                x.core_size() / beams, call.result(0).rows<void>(), beams),
                      call.stream());
}

cudaError_t LayoutPrompts(const Call& call) {
  const Buffer tokens = call.operand("tokens");
  SpreadArgs args =
      WholeRows(call.rows(), tokens.element_bytes(), tokens.rows<const void>(), tokens.core_size(),
                call.result(0).rows<void>(), call.attribute("num_beams"));
  args.starts = call.operand("starts").rows<const int32_t>();
  args.ends = call.operand("ends").rows<const int32_t>();
  args.width = call.attribute("max_length");
  args.window = call.attribute("window");
  args.pad_left = call.attribute("pad_left");
  args.fill = call.operand("pad_id").rows<const void>();

  const auto slots = call.operand("slots").rows<const int32_t>();
  if (!slots) return LaunchSpread(args, call.stream());
  // The row axes are the slots and then the entries, and a shard may hold part of either.
  args.width = slots.map.count;
  args.rows = slots.map.repeat;
  if (args.width * args.rows != call.rows()) throw std::invalid_argument("slots must lead");
  return LaunchSpreadTimeMajor(args, slots.data, call.stream());
}

const bool registered = Register<Spread>("spread") &&
                        Register<BroadcastFirstBeam>("broadcast_first_beam") &&
                        Register<LayoutPrompts>("layout_prompts");

}  // namespace
}  // namespace jaxdecode
