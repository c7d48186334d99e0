"""Both strategies for one entry, in float64 NumPy over whole sequences.

`logits_of(tokens)` gives the logits that follow the generated `tokens`.
"""

import dataclasses

import numpy as np

import jaxdecode as jd
from support import oracle

RUNNING, EOS, LENGTH, STOP, INVALID = jd.FinishReason


@dataclasses.dataclass
class Sequence:
    tokens: list
    logprobs: list
    reason: int = RUNNING
    score: float = 0.0
    raw_logprobs: list | None = None


def penalised(x, generated, prompt=(), repetition=None, presence=None, frequency=None):
    x = np.array(x, np.float64)
    for token in {*generated, *prompt} if repetition else ():
        x[token] = x[token] / repetition if x[token] > 0 else x[token] * repetition
    for token in set(generated):
        x[token] -= (presence or 0) + (frequency or 0) * generated.count(token)
    return x


def sample(
    logits_of,
    noise_at,
    *,
    max_new_tokens,
    prompt=(),
    eos_id=(),
    max_lengths=np.inf,
    stop_sequences=(),
    processor=lambda x, tokens: x,
    repetition_penalty=None,
    presence_penalty=None,
    frequency_penalty=None,
    top_p=1.0,
    top_p_decay=None,
    top_p_min=1e-6,
    top_p_reset_id=(),
    **filters,
):
    """`noise_at(t)` is the Gumbel noise `[V]` of token `t`."""
    out, p = Sequence([], [], LENGTH, raw_logprobs=[]), top_p
    penalties = (repetition_penalty, presence_penalty, frequency_penalty)
    for t in range(min(max_new_tokens, max_lengths)):
        raw = np.float64(logits_of(out.tokens))
        x = penalised(processor(raw, out.tokens), out.tokens, prompt, *penalties)
        x = oracle.filter_row(x, top_p=p, **filters)
        token = int(np.argmax(x + noise_at(t)))
        out.tokens.append(token)
        out.logprobs.append(oracle.log_softmax(x)[token])
        out.raw_logprobs.append(oracle.log_softmax(raw[: filters.get("vocab_size")])[token])
        if top_p_decay is not None:
            p = top_p if token in top_p_reset_id else max(p * top_p_decay, top_p_min)
        if token in eos_id or any(out.tokens[-len(stop) :] == stop for stop in stop_sequences):
            out.reason = EOS if token in eos_id else STOP
            break
    out.score = sum(out.logprobs)
    return out


def beam_search(
    logits_of,
    *,
    num_beams,
    max_new_tokens,
    prompt=(),
    eos_id=(),
    length_penalty=1.0,
    length_offset=0.0,
    early_stopping=False,
    diversity_rate=0.0,
    repetition_penalty=None,
    bias=None,
    vocab_size=None,
    processor=lambda x, tokens: x,
    complete=lambda tokens: False,
):
    widths = np.atleast_1d(num_beams).tolist()

    def normalised(total, length):
        return total / ((length_offset + length) / (length_offset + 1)) ** length_penalty

    def extensions(rank, beam):
        x = oracle.log_softmax(oracle.adjust(logits_of(beam.tokens), bias, None, vocab_size))
        x = penalised(processor(x, beam.tokens), beam.tokens, prompt, repetition_penalty)
        total = sum(beam.logprobs) + diversity_rate * rank
        return [(total + x[i], beam, int(i), x[i]) for i in np.flatnonzero(x > -np.inf)]

    live, pool = [Sequence([], [])], []
    for length in range(1, max_new_tokens + 1):
        width = widths[min(length, len(widths)) - 1]
        found = [found for rank, beam in enumerate(live) for found in extensions(rank, beam)]
        found = sorted(found, key=lambda found: -found[0])[: max(2, 1 + len(eos_id)) * width]
        live = []
        for rank, (_, beam, token, logprob) in enumerate(found):
            new = Sequence([*beam.tokens, token], [*beam.logprobs, logprob])
            new.score = normalised(sum(new.logprobs), length)
            if token in eos_id or complete(new.tokens) or length == max_new_tokens:
                new.reason = EOS if token in eos_id else STOP if complete(new.tokens) else LENGTH
                pool += [new] * (rank < width)
            elif len(live) < width:
                live.append(new)
        pool = sorted(pool, key=lambda sequence: -sequence.score)[: max(widths)]
        if not live:
            break
        horizon = max_new_tokens if early_stopping == "never" and length_penalty > 0 else length
        hope = normalised(max(sum(beam.logprobs) for beam in live), horizon)
        if len(pool) == max(widths) and (early_stopping is True or hope <= pool[-1].score):
            break
    return pool + [Sequence([], [], INVALID, -np.inf)] * (max(widths) - len(pool))


def assert_matches(out, index, expected, pad_id=0, atol=1e-4):
    """Checks every field of the sequence at `index` of a `Generation`."""
    tokens = np.asarray(out.tokens)[index].tolist()
    spare = len(tokens) - len(expected.tokens)
    assert tokens == expected.tokens + [pad_id] * spare
    assert np.asarray(out.lengths)[index] == len(expected.tokens)
    assert np.asarray(out.finish_reason)[index] == expected.reason
    np.testing.assert_allclose(np.asarray(out.scores)[index], expected.score, atol=atol)
    for name in ("logprobs", "raw_logprobs"):
        if (values := getattr(expected, name)) is not None:
            found = np.asarray(getattr(out, name))[index]
            np.testing.assert_allclose(found, values + [0] * spare, atol=atol)


def assert_same(found, expected):
    """Two results agree exactly in their integers, and to rounding in their floats."""
    for name in ("tokens", "lengths", "finish_reason", "scores", "logprobs"):
        a, b = (np.asarray(getattr(out, name)) for out in (found, expected))
        assert a.dtype == b.dtype
        np.testing.assert_allclose(a, b, atol=1e-5, rtol=1e-6, err_msg=name)
