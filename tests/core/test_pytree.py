import dataclasses

import jax
import numpy as np

import jaxdecode as jd


def test_a_result_saved_with_fewer_fields_opens_with_none_in_the_new_ones():
    released = [*np.arange(6), "state"]
    out = jd.Generation.tree_unflatten((), released)
    fields = [getattr(out, field.name) for field in dataclasses.fields(out)]
    assert fields == released + [None] * (len(fields) - len(released))


def test_static_fields_are_in_the_structure_and_the_rest_are_named_leaves():
    def sampler(length, temperature):
        return jd.Sampler(max_new_tokens=length, temperature=temperature)

    assert jax.tree.structure(sampler(3, 0.5)) == jax.tree.structure(sampler(3, 2))
    assert jax.tree.structure(sampler(3, 0.5)) != jax.tree.structure(sampler(4, 0.5))
    leaves = {jax.tree_util.keystr(k): x for k, x in jax.tree.leaves_with_path(sampler(3, 0.5))}
    assert leaves[".temperature"] == 0.5


def test_a_subclass_can_be_registered_in_the_usual_way():
    @jax.tree_util.register_pytree_with_keys_class
    class Mine(jd.Sampler):
        pass

    doubled = jax.tree.map(lambda x: 2 * x, Mine(max_new_tokens=3, temperature=0.5))
    assert (type(doubled), doubled.temperature) == (Mine, 1)
