// The Python module: it exports the XLA handlers and says how they were built.
#include <nanobind/nanobind.h>

#include "handlers/registry.h"

namespace nb = nanobind;

NB_MODULE(_cuda, m) {
  nb::dict handlers;
  for (const auto& [name, handler] : jaxdecode::Registry()) {
    handlers[name] = nb::capsule(reinterpret_cast<void*>(handler));
  }
  m.attr("handlers") = handlers;
  m.attr("jaxlib_version") = JAXDECODE_JAXLIB;
  m.attr("architectures") = JAXDECODE_ARCHITECTURES;
}
