"""Constraints on the tokens that `Sampler` and `BeamSearch` may emit."""

from jaxdecode.constraints._json_schema import JsonSchema
from jaxdecode.constraints._protocol import Constraint
from jaxdecode.constraints._regex import Regex

__all__ = ["Constraint", "JsonSchema", "Regex"]
