"""FlashInfer and XGrammar, where they are installed. They run through PyTorch."""

import functools
import importlib.util
from collections.abc import Callable
from typing import Any

import numpy as np

import jaxdecode as jd
from benchmarks.timing import torch_us

Forms = dict[str, Callable[[], Any]]


def _installed(*names: str) -> bool:
    return all(importlib.util.find_spec(name) for name in ("torch", *names))


def _tensor(x: Any) -> Any:
    import torch

    return torch.from_dlpack(x) if not isinstance(x, np.ndarray) else torch.tensor(x, device="cuda")


def flashinfer_samplers(logits: Any, temperature: float, **filters: Any) -> Forms:
    """Every way that FlashInfer has of drawing with these options."""
    if not _installed("flashinfer") or temperature == 0:
        return {}
    from flashinfer import cake_sampling, sampling

    x, values = _tensor(logits), filters.values()
    probs = functools.partial(sampling.softmax, x, temperature)
    return {
        (): {
            "from logits": lambda: sampling.sampling_from_logits(x / temperature),
            "from probs": lambda: sampling.sampling_from_probs(probs()),
        },
        ("top_k", "top_p"): {
            "from logits": lambda: sampling.top_k_top_p_sampling_from_logits(
                x / temperature, *values
            ),
            "cake": lambda: cake_sampling.top_k_top_p_sampling_from_probs(probs(), *values),
        },
        ("top_p",): {"from probs": lambda: sampling.top_p_sampling_from_probs(probs(), *values)},
        ("min_p",): {"from probs": lambda: sampling.min_p_sampling_from_probs(probs(), *values)},
    }[tuple(filters)]


def flashinfer_beams(logits: Any, scores: Any) -> Forms:
    """The best 2K sums of each entry."""
    if not _installed("flashinfer"):
        return {}
    from flashinfer import top_k

    batch, beams, vocab = logits.shape
    x, running = _tensor(logits).view(-1, vocab), _tensor(scores).view(-1, 1)

    def twice() -> Any:
        sums = top_k(x, 2 * beams)[0] + (running - x.float().logsumexp(-1, keepdim=True))
        return top_k(sums.view(batch, -1), 2 * beams, sorted=True)[0]

    return {"top_k twice": twice}


def xgrammar_us(logits: np.ndarray, bitmask: np.ndarray) -> float | None:
    """The time of XGrammar's in-place kernel on bfloat16 logits."""
    if not _installed("xgrammar"):
        return None
    from xgrammar.kernels.apply_token_bitmask_inplace_cuda import apply_token_bitmask_inplace_cuda

    x, mask = _tensor(logits.astype(np.float32)).bfloat16(), _tensor(bitmask.view(np.int32))
    apply_token_bitmask_inplace_cuda(x, mask)
    np.testing.assert_array_equal(x.float().cpu(), np.float32(jd.apply_bitmask(logits, bitmask)))
    return torch_us(lambda: apply_token_bitmask_inplace_cuda(x, mask))
