"""`pytest tests/properties --hypothesis-profile long` tries many more examples, new each time."""

import pathlib
import sys

from hypothesis import HealthCheck, settings

# The oracles and their checks live with each operation's own tests.
sys.path += [str(pathlib.Path(__file__).parents[1] / folder) for folder in ("selection", "copies")]

# An example that meets a new shape waits for the compiler.
settings.register_profile(
    "quick",
    max_examples=50,
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
settings.register_profile(
    "long", settings.get_profile("quick"), max_examples=1500, derandomize=False, print_blob=True
)
