"""Generates text with a Hugging Face model, in one compiled loop."""

import argparse
import contextlib
import signal
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NoReturn

import jax
import numpy as np
from jax import Array

import jaxdecode as jd
from jaxdecode.demo import Cache, Model, Tokenizer
from jaxdecode.demo._checkpoint import read_json

_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_PROMPT = "Explain in two sentences why the sky is blue."
_TEMPERATURE = 0.6
_SAMPLING_ONLY = ("temperature", "top_k", "top_p", "min_p", "presence_penalty", "frequency_penalty")
_ENDINGS = {
    jd.FinishReason.EOS: "ended by the model",
    jd.FinishReason.STOP: "ended by the constraint",
    jd.FinishReason.LENGTH: "cut short by --max-new-tokens",
}


def _refuse(message: str) -> NoReturn:
    print("error:", *message.split(), file=sys.stderr)
    sys.exit(2)


@contextlib.contextmanager
def _mistakes(*kinds: type[Exception]) -> Iterator[None]:
    """Exceptions of these kinds are the user's mistakes here, and get one line."""
    try:
        yield
    except kinds as error:
        _refuse(str(error))


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        _refuse(message)


def _parser() -> _Parser:
    parser = _Parser(prog="python -m jaxdecode.demo", description=__doc__)
    add = parser.add_argument
    add("prompt", nargs="?", default=_PROMPT, help="default: %(default)s")
    add("--model", default=_MODEL, help="a Hugging Face name or a folder (default: %(default)s)")
    add("--dtype", default="float32", choices=["float32", "bfloat16", "float16"])
    add("--no-chat", action="store_true", help="continue the prompt, with no chat template")
    add("--max-new-tokens", type=int, default=128, metavar="N", help="default: %(default)s")
    add("--repetition-penalty", type=float, metavar="X", help="above 1 discourages repeats")
    add("--implementation", choices=["cuda", "xla"], help="default: cuda on an NVIDIA GPU")

    add = parser.add_argument_group("sampling").add_argument
    add("--temperature", type=float, metavar="T", help=f"0 is greedy (default: {_TEMPERATURE})")
    add("--top-k", type=int, metavar="K", help="keep the K likeliest tokens")
    add("--top-p", type=float, metavar="P", help="keep the likeliest tokens up to a mass of P")
    add("--min-p", type=float, metavar="P", help="keep tokens at least P times the likeliest")
    add("--presence-penalty", type=float, metavar="X", help="subtracted once a token has come")
    add("--frequency-penalty", type=float, metavar="X", help="subtracted for each time it came")
    add("--seed", type=int, default=0, metavar="N", help="default: %(default)s")

    add = parser.add_argument_group("beam search").add_argument
    add("--beams", type=int, metavar="N", help="search with N beams, and print the best text")
    add("--length-penalty", type=float, metavar="X", help="higher favours longer (default: 1)")

    add = parser.add_argument_group("constraints").add_mutually_exclusive_group().add_argument
    add("--regex", metavar="PATTERN", help="the whole text must match this")
    add("--json-schema", type=Path, metavar="FILE", help="the text must be JSON of this schema")
    return parser


def _strategy_options(args: argparse.Namespace) -> dict[str, Any]:
    """The flags of the chosen strategy. One that it would ignore is a mistake."""

    def given(*names: str) -> dict[str, Any]:
        return {name: getattr(args, name) for name in names if getattr(args, name) is not None}

    if args.max_new_tokens < 1:
        raise ValueError(f"--max-new-tokens must be at least 1, got {args.max_new_tokens}")
    shared = given("max_new_tokens", "repetition_penalty", "implementation")
    sampling, search = given(*_SAMPLING_ONLY), given("length_penalty")
    if args.beams is None:
        if search:
            raise ValueError("--length-penalty needs --beams")
        return {"temperature": _TEMPERATURE} | shared | sampling
    if sampling:
        flag = next(iter(sampling)).replace("_", "-")
        raise ValueError(f"--{flag} is for sampling, and does not go with --beams")
    return {"num_beams": args.beams, "num_return": 1} | shared | search


def _constraint(args: argparse.Namespace, tokenizer: Tokenizer) -> jd.constraints.Constraint | None:
    if args.regex is not None:
        return jd.constraints.Regex(args.regex, tokenizer.backend, eos_id=tokenizer.eos_id)
    if args.json_schema is not None:
        schema = read_json(args.json_schema)
        return jd.constraints.JsonSchema(schema, tokenizer.backend, eos_id=tokenizer.eos_id)
    return None


class _Printer:
    """Prints a text as its tokens arrive."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._tokens: list[int] = []
        self._printed = 0

    def on_token(self, step: int, tokens: np.ndarray, done: np.ndarray) -> None:
        self._tokens.append(tokens.item())
        # A character that spans tokens decodes as U+FFFD until its last byte has come.
        self._print(self._tokenizer.decode(self._tokens).rstrip("\ufffd"))

    def finish(self, tokens: np.ndarray) -> None:
        self._print(self._tokenizer.decode(tokens) + "\n")

    def _print(self, text: str) -> None:
        print(text[self._printed :], end="", flush=True)
        self._printed = max(self._printed, len(text))


def _timed_generate(
    model: Model,
    strategy: jd.Sampler | jd.BeamSearch,
    prompt: np.ndarray,
    key: Array,
    on_token: Callable[..., None] | None,
) -> tuple[jd.Generation, float]:
    """The result, and the seconds that the loop took once compiled."""

    def loop(model: Model, strategy: Any, cache: Cache, logits: Array, key: Array) -> jd.Generation:
        return jd.generate(
            strategy,
            model.step,
            cache,
            logits,
            key=key,
            prompt=prompt,
            state_axes=cache.axes,
            cache_start=cache.start,
            on_token=on_token,
        )

    inputs = (model, strategy, *model.prefill(prompt, strategy.max_new_tokens), key)
    compiled = jax.jit(loop).lower(*inputs).compile()
    jax.block_until_ready(inputs)
    start = time.perf_counter()
    result = jax.block_until_ready(compiled(*inputs))
    jax.effects_barrier()
    return result, time.perf_counter() - start


def _prepare(
    args: argparse.Namespace,
) -> tuple[Model, Tokenizer, jd.Sampler | jd.BeamSearch, np.ndarray]:
    """Loads and checks all that the user named, without running the model."""
    options = _strategy_options(args)
    # Any operation says why the implementation cannot run.
    jd.softmax(np.zeros(1, np.float32), implementation=args.implementation)
    tokenizer = Tokenizer.load(args.model)
    prompt = tokenizer.encode(args.prompt, chat=not args.no_chat)
    with _mistakes(TypeError):
        constraint = _constraint(args, tokenizer)
    model = Model.load(args.model, dtype=args.dtype)
    with _mistakes(TypeError):
        strategy = (jd.Sampler if args.beams is None else jd.BeamSearch)(
            eos_id=tokenizer.eos_id,
            vocab_size=min(tokenizer.vocab_size, model.config.vocab_size),
            constraint=constraint,
            **options,
        )
    model.config.check_room(prompt.shape[1], args.max_new_tokens)
    jax.eval_shape(
        lambda: strategy.init(1, model.config.vocab_size, key=jax.random.key(0), prompt=prompt)
    )
    return model, tokenizer, strategy, prompt


def main(argv: Sequence[str] | None = None) -> None:
    """Runs the command line. The text goes to standard output, all else to standard error."""
    args = _parser().parse_args(argv)
    with _mistakes(ValueError, OSError, ImportError, RuntimeError):
        model, tokenizer, strategy, prompt = _prepare(args)

    # From here on an exception is a bug, and keeps its traceback.
    key = jax.random.key(args.seed % 2**32)
    printer = _Printer(tokenizer)
    # Which beam wins is known only at the end.
    on_token = printer.on_token if args.beams is None else None
    result, seconds = _timed_generate(model, strategy, prompt, key, on_token)
    length, reason = result.lengths.item(), jd.FinishReason(result.finish_reason.item())
    printer.finish(np.ravel(result.tokens)[:length])
    if reason not in _ENDINGS:
        _refuse("no token could follow: the logits are NaN, or the constraint allows none")
    print(
        f"[{length} tokens, {_ENDINGS[reason]}; {length / seconds:.1f} tokens/s; "
        f"implementation: {args.implementation or jd.default_implementation()} "
        f"on {jax.devices()[0].device_kind}]",
        file=sys.stderr,
    )


if __name__ == "__main__":
    # As Python exceptions, these would surface inside the loop's callback, with a traceback.
    for name in ("SIGINT", "SIGPIPE"):
        if hasattr(signal, name):
            signal.signal(getattr(signal, name), signal.SIG_DFL)
    sys.stdout.reconfigure(encoding="utf-8")  # type: ignore[union-attr]
    main()
