"""A primitive with no handler, for an operation that must see its whole batch and its devices."""

from typing import Any

from jaxdecode._ffi import lowering
from jaxdecode._ffi.kernel import Kernel
from jaxdecode._ffi.signature import Signature


class Composite(Kernel):
    """A `Kernel` whose twin runs everywhere, and calls other kernels.

    The twin is traced only when the program is lowered, so the rows that it sees include those
    that `vmap` added. It and `backward` also take `implementation`, to pass on, and `mesh`: None,
    or a mesh whose Auto axes span the devices over which the compiler may split the call.
    """

    def _register(self) -> str:
        return f"jaxdecode_{self._name}"

    def _context(self, ctx: Any, signature: Signature) -> dict[str, object]:
        return super()._context(ctx, signature) | {"mesh": lowering.auto_mesh(ctx)}

    def _lower_twin(self, ctx: Any, *values: Any, signature: Signature) -> Any:
        context = self._context(ctx, signature)
        return lowering.inline(
            lambda *arrays: self._run_twin(*arrays, signature=signature, **context), ctx, values
        )

    def _lower_cuda(self, ctx: Any, *values: Any, signature: Signature) -> Any:
        return self._lower_twin(ctx, *values, signature=signature)
