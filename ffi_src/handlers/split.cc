#include "kernels/split/split.h"

#include "handlers/logits.h"

namespace jaxdecode {
namespace {

SplitArgs SplitOf(const Call& call, FilterArgs filter) {
  const auto size = [&](const char* name) { return static_cast<uint32_t>(call.attribute(name)); };
  const Buffer heard = call.operand("heard");
  return {filter,
          call.operand("part").rows<const int32_t>(),
          call.operand("tokens").rows<const int32_t>(),
          static_cast<Mode>(call.attribute("mode")),
          size("parts"),
          size("width"),
          size("short_k"),
          size("ranked"),
          size("list_at"),
          size("dead_bits"),
          size("may_tally") != 0,
          heard.rows<const uint32_t>(),
          heard ? static_cast<uint32_t>(heard.core().back()) : 0};
}

template <auto launch>
cudaError_t Round(const Call& call) {
  SplitArgs args = SplitOf(call, FilterOf(call));
  args.message = call.result(0).rows<uint32_t>();
  args.words = call.result(0).core_size();
  return launch(args, call.rows(), call.stream());
}

cudaError_t Settle(const Call& call) {
  const auto ints = [&](size_t index) { return call.result(index).rows<int32_t>().data; };
  const auto floats = [&](size_t index) { return call.result(index).rows<float>().data; };
  const SplitSettleArgs args{SplitOf(call, FilterOf(call, {})),
                             ints(0),
                             call.result(1).rows<bool>().data,
                             ints(2),
                             ints(3),
                             ints(4),
                             floats(5),
                             floats(6),
                             floats(7),
                             floats(8),
                             floats(9),
                             floats(10),
                             floats(11),
                             floats(12),
                             floats(13)};
  return LaunchSplitSettle(args, call.rows(), call.stream());
}

const bool registered = Register<Round<LaunchSplitOpen>>("split_open") &&
                        Register<Round<LaunchSplitAdvance>>("split_advance") &&
                        Register<Settle>("split_settle");

}  // namespace
}  // namespace jaxdecode
