// The list of handlers, which each handler's file adds itself to.
#pragma once

#include <utility>
#include <vector>

#include "xla/ffi/api/c_api.h"

namespace jaxdecode {

inline std::vector<std::pair<const char*, XLA_FFI_Handler*>>& Registry() {
  static std::vector<std::pair<const char*, XLA_FFI_Handler*>> handlers;
  return handlers;
}

}  // namespace jaxdecode
