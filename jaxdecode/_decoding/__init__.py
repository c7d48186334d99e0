"""The two strategies, and the loops that drive them."""

from jaxdecode._decoding.beam_search import BeamSearch
from jaxdecode._decoding.beams.state import BeamState
from jaxdecode._decoding.generate import generate
from jaxdecode._decoding.generate_many import generate_many
from jaxdecode._decoding.results import FinishReason, Generation
from jaxdecode._decoding.sampler import Sampler
from jaxdecode._decoding.sampling.state import SamplerState
from jaxdecode._decoding.speculate import speculate

__all__ = [
    "BeamSearch",
    "BeamState",
    "FinishReason",
    "Generation",
    "Sampler",
    "SamplerState",
    "generate",
    "generate_many",
    "speculate",
]
