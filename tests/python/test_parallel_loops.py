"""Ordinary spellings of loops keep their parallelism."""

import numpy as np
import pytest
from python.oracle import as_python

import kernelgen as kg

RNG = np.random.default_rng(0)


def until_small(u):
    for _ in range(3):
        error = 0.0
        for i in range(u.shape[0]):
            for j in range(u.shape[1]):
                u[i, j] /= 2
                error = max(error, abs(u[i, j]))
    return error


def best_alignment(h):
    best = 0.0
    for i in range(1, h.shape[0]):
        for j in range(1, h.shape[1]):
            h[i, j] += max(h[i - 1, j], h[i, j - 1])
            best = max(best, h[i, j])
    return best


@pytest.mark.parametrize("function", [until_small, best_alignment])
def test_every_nest_is_spread_over_a_gpu(function):
    x = RNG.integers(-9, 9, (13, 10)).astype(float)
    plain = as_python(function, x).plain(x)
    fast = kg.autoschedule(plain, "cuda", dict.fromkeys(plain.sizes, 4096))
    spread = {iname for iname, tag in fast.tags.items() if tag.startswith(("g.", "l."))}
    deepest = [s for s in fast.statements if len(s.inames) > 1 and "x" not in s.reads]
    assert all(spread.intersection(s.inames) for s in deepest)
