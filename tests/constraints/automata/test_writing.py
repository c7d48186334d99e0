"""A pattern that is written from an automaton matches what Python's `re` does."""

import itertools
import re

import pytest

from jaxdecode.constraints._compile.limits import Effort
from jaxdecode.constraints._compile.patterns.nfa import of_tree
from jaxdecode.constraints._compile.patterns.syntax import parse
from jaxdecode.constraints._compile.patterns.writing import as_pattern

TEXTS = ["".join(text) for n in range(7) for text in itertools.product("ab日", repeat=n)]


def written(pattern):
    return as_pattern(of_tree(parse(pattern, Effort()), Effort()))


@pytest.mark.parametrize("pattern", ["", "(ab|b日?)*a", "(?!.*aa)[^b]{2,4}b*", "(a|b)*a(a|b){2}"])
def test_it_matches_the_same_texts(pattern):
    python = re.sub(r"\\x{(\w+)}", lambda code: f"\\U{code[1]:0>8}", written(pattern))
    found = list(filter(re.compile(python).search, TEXTS))
    assert found == list(filter(re.compile(pattern).fullmatch, TEXTS))


@pytest.mark.parametrize("pattern", ["a{600}", "(a|b)*a(a|b){7}"])
def test_one_that_is_too_large_is_given_up(pattern):
    assert written(pattern) is None
