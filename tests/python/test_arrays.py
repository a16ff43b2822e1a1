"""Array statements mean what they mean to numpy."""

import math

import numpy as np
import pytest
from python.oracle import as_python

import kernelgen as kg

RNG = np.random.default_rng(0)
ARGUMENTS = {
    "x": RNG.normal(size=7),
    "y": RNG.normal(size=7).astype("float32"),
    "a": RNG.normal(size=(4, 7)),
    "b": RNG.normal(size=(7, 3)),
    "t": RNG.normal(size=(2, 4, 7)),
    "k": np.array([3, -1, 0, 3, 5], "int32"),
    "n": 3,
}

EXPRESSIONS = {
    "slices": "x[1:], x[:-2], x[::2], x[::-1], x[5:1:-2], x[-20:20], x[4:2], x[n:], x[-n:], "
    "a[1:, n]",
    "axes": "x[None, :] * x[:, None], t[..., 0], a.T, t.transpose(2, 0, 1), t.mT, a[:, :1] + x",
    "moves": "np.moveaxis(t, 0, -1), np.swapaxes(t, 0, 1), np.flip(a, 1), np.expand_dims(x, 0)",
    "reshapes": "a.reshape(-1), t.reshape(8, 7), x.reshape(-1, 1), a.T.ravel(), a[:1].squeeze()",
    "types": "y * 2.5, y * x, k / 2, k // 2, k * 0.5, y.astype(np.float16), x > 0, -k, abs(k) ** 2",
    "ufuncs": "np.exp(y), np.maximum(x, 0), np.clip(x, -1, 0.5), np.round(x, 1), np.float32(x)",
    "choices": "np.where(x > 0, y, 0), np.where(x > 0, 1, 0.5), (x > 0) & (y < 0), ~(x > 0)",
    "gathers": "x[k], a[:, k], a[k % 4, k], t[1, :, k], x[[1, 0]], np.take(a, k, axis=1)",
    "masks": "x[x > 0].sum(), x[x > 0].mean(), (x[x < 0] * y[x < 0]).max(), a[a[:, 0] > 0].sum()",
    "selections": "x[x > 0], a[a > 0], a[:, x > 0], a[a[:, 0] > -1].mean(0), len(x[x > 0]), "
    "x[:k[0]], x[1::k[0]], x[x > 9], x[x > 0] @ y[x > 0], a[range(4), k[:4]]",
    "sums": "a.sum(), a.sum(0), np.sum(t, axis=(0, 2), keepdims=True), k.sum(), (x > 0).sum(), "
    "k[0].sum()",
    "extrema": "a.max(1), np.min(t, -1), a.argmax(), np.argmin(a, axis=0), (a > 1).any(1), x.all()",
    "moments": "a.mean(0), k.mean(), np.var(a, axis=1, ddof=1), y.std(), x.prod(), np.trace(a)",
    "norms": "np.linalg.norm(x), np.linalg.norm(a, axis=0), np.linalg.norm(x, np.inf), "
    "a - a.mean()",
    "scans": "x.cumsum(), np.cumsum(a, axis=0), np.cumprod(k), np.maximum.accumulate(x)",
    "products": "a @ b, a @ x, x @ b, x @ x, t @ b, np.dot(a, b), k @ k, np.outer(x, k), "
    "a @ b @ b.T",
    "einsum": "np.einsum('ij,jk', a, b), np.einsum('...j,j->...', t, x), "
    "np.einsum('ij,j,jk->k', a, x, b)",
    "contractions": "np.tensordot(t, a, 2), np.vdot(x * 1j, x), np.add.outer(x, k), "
    "np.add.reduce(a)",
    "rolls": "np.roll(x, 2), np.roll(a, (-1, n), (0, 1)), np.roll(a, 9), np.diff(a, axis=0)",
    "joins": "np.concatenate((x, y[:2])), np.stack([x, x], 1), np.vstack((a, x)), "
    "np.hstack((a, a))",
    "pads": "np.pad(a, 1), np.pad(x, (2, 1), 'wrap'), np.pad(a, 1, mode='edge'), np.repeat(x, 2)",
    "new": "np.zeros((n, 2)), np.ones_like(k), np.full(n, 2), np.arange(n), np.arange(9, n, -2)",
    "grids": "np.linspace(0, x[0], n), np.arange(0, 1, 0.25), np.eye(n), np.meshgrid(x, y[:2])[1]",
    "steps": "np.linspace(-1, 1, n + 1, dtype=int), np.linspace(np.uint8(9), np.uint8(n), 4), "
    "np.arange(-3, 3, 1.5, dtype=int)",
    "options": "np.mean(k, dtype=np.int32), np.less(x, 0.5, dtype=bool), a.argmax(keepdims=True), "
    "np.einsum('i,i,i', k * 30000, k * 30000, x[:5]), t[:, k[:2], ..., k[:2]]",
    "literals": "np.array([x[0], 1, n]), np.array([[1, 2], [3, 4]]) @ a[:2], np.tril(a), "
    "np.diag(x)",
    "sorts": "np.sort(a, 0), k.argsort()",
    "a median with NaN": "np.median(np.log(x))",
    "a median of a selection": "np.median(x[x > 0])",
    "searches": "np.searchsorted(np.arange(4), k, 'right'), np.interp(x, np.arange(5) - 2, k)",
    "positions": "np.nonzero(a > 0), np.where(x > 0), np.unravel_index(a.argmax(), a.shape), "
    "np.bincount(k + 1, minlength=8), np.mgrid[:n, 1:3], np.ogrid[0:1:3j, :2], np.indices((n, 2))",
    "signals": "np.convolve(x, k[:2], 'same'), np.correlate(k[:2], x, 'same'), np.gradient(a, 2), "
    "np.trapezoid(a, x), np.polyval(k, x), np.cross(b, x[:3]), np.sinc(x), np.average(a, 1, y)",
    "gaps": "np.nansum(np.log(x)), np.nanmean(np.log(y)), np.nanmax(np.log(a), 0), np.nanmin(k), "
    "np.nan_to_num(np.log(y)), np.divide(x, y, out=np.zeros_like(x), where=y > 0), np.ptp(x)",
    "copies": "np.tile(k, (2, n)), *np.split(a, [2], 1), np.append(x, 1), np.column_stack((x, y)), "
    "np.pad(a, (1, 3), 'reflect'), np.pad(x, 2, 'symmetric'), np.select([x > 1, x > 0], [x, 2])",
    "lists": "np.array([[i * j for j in range(300)] for i in k]), np.sum([v * 2 for v in x]), "
    "np.tri(n), np.identity(n, int), np.array_equal(x, y)",
    "shapes": "a.shape, len(a), t.size, t.ndim, np.zeros(a.shape[::-1], a.dtype), np.diag(a, 1)",
}

STATEMENTS = {
    "overlap": "x[1:] = x[:-1]; x[:] = x[::-1]; a[:, :4] = a[:, :4].T; x[1:-1] += x[2:]",
    "broadcast": "a[:] = x; a[1] = 0; a /= a[2, 2]; t[0] = a[:1]; a -= a.mean(0); k[:] = x[:5] * 9",
    "views": "v = a[1:, ::2]; v *= 2; w = v.T; w[0] = 5; c = v.copy(); v[...] = 0; a[0, :4] = c[0]",
    "copies": "c = x + 1; x[:] = 0; g = y[k]; y[:] = 1; x += c; y[:5] += g",
    "masks": "x[x > 0] = 0; y[y < 0] *= 2; m = a > 0; a[m] = -a[m]; t[t[:, 0, 0] > 0] = 1",
    "mask of itself": "x[x[::-1] > 0] = -1",
    "masks among subscripts": "a[a[:, 0] > 0, 1] *= -1; a[:, x > 0] = 0; b[x > 0] = x[:3]; "
    "y[x > 0] += np.arange((x > 0).sum())",
    "views that numpy makes": "a.ravel()[3] = 1; a.flat[5] = 2; a[1:].reshape(7, 3)[2] = 3; "
    "v = np.broadcast_to(x, (2, 7)); x[0] = 4; a[:2] += v; w = np.einsum('ij->ji', b); w[0] = 5",
    "views and copies": "x.conj()[0] = 1; f = a.flat[1:3]; a[0] = 1; x[1:3] = f; "
    "c = a.T.copy(); c.ravel()[0] = 2; d = a * 2; d.ravel()[1] = 3; "
    "p = [y * 2] * 2; p[0][0] = 1; return c, d, p[1]",
    "one of two arrays": "v = a[0] if x[0] > 0 else x; v[1] = 0\n    for i in range(n):\n"
    "        p, q = (x, a[1]) if i % 2 else (a[1], x); q[1:] = p[:-1]",
    "one of two, or none": "for i in range(n):\n        if x[i] > 0: v = x\n"
    "        elif y[i] > 0: continue\n        else: v = a[0]\n        v[i] += 1",
    "a new array on one path": "if x.sum() > 0: x = x / 2\n    if x.sum() > 99: a = a * 2\n"
    "    x[0] = a[0, 0] = 5; return x",
    "a first iteration apart": "s = 0\n    for row in a: s += row; y = y + x; x[0] += 1; x = x * 2"
    "\n    return s, y, sum(b)",
    "a typed cell in a sum": "for v in x:\n        c = np.zeros((), int); c[()] = v * 5; y[0] += c",
    "scatters": "x[k] = y[:5]; y[k] += 1; np.add.at(a[0], k, 1); a[:, k] *= 2",
    "out": "np.add(x, 1, out=x); np.matmul(a, b, out=t[0, :, :3]); y.fill(2); "
    "np.fill_diagonal(a, 0)",
    "rows": "a[0], a[1] = a[1], a[0]; b[[0, 1]] = b[[1, 0]]; x[0], x[1] = x[1], x[0]",
    "triangles": "for i in range(4):\n        a[i, :i] = x[:i] * a[i, i:].sum(); "
    "y[i] = a[i, :i] @ x[:i]",
    "windows": "for i in range(7):\n        w = x[max(i - 2, 0):i + 3] * 2; "
    "y[i] = w.mean() + x[i - 2:i].sum()",
    "bounds from data": "for j in k:\n        w = x[:j] + 1; y[:j] += w",
}


def jitted(body):
    return kg.jit(f"def f({', '.join(ARGUMENTS)}):\n    {body}", "cpu")


SLOW = {
    "selections",
    "a median with NaN",
    "a median of a selection",
    "positions",
    "signals",
    "gaps",
}


@pytest.mark.parametrize(
    "text",
    [
        pytest.param(text, id=name, marks=[pytest.mark.slow] if name in SLOW else [])
        for name, text in EXPRESSIONS.items()
    ],
)
def test_expressions(text):
    as_python(jitted(f"return {text}"), **ARGUMENTS)


@pytest.mark.parametrize("text", STATEMENTS.values(), ids=STATEMENTS)
def test_statements(text):
    as_python(jitted(text), **ARGUMENTS)


@pytest.mark.parametrize(
    "made", ["a.T * 2", "np.zeros_like(a.T)", "a[:, k]", "x[:6].reshape(2, 3).T + 1"]
)
def test_a_new_array_keeps_its_operands_layout(made):
    with pytest.raises(kg.ParseError, match="numpy may make it as a copy"):
        jitted(f"c = {made}; c.ravel()[0] = 1; return c")(**ARGUMENTS)


@pytest.mark.parametrize(
    "call", ["np.nansum(a, 0, float)", "a.mean(0, None, x)", "np.ptp(a, 0, x)"]
)
def test_an_option_by_position_is_not_taken_for_another(call):
    with pytest.raises(kg.ParseError, match="too many positional"):
        jitted(f"return {call}")(**ARGUMENTS)


def test_each_call_gets_numpys_rules_for_its_own_sizes():
    function = kg.jit(lambda x, y, n: (x[1:-1] * y)[:n] + x[-n], "cpu")
    for length, other, n in [(6, 4, 2), (6, 1, 2), (7, 5, 6), (3, 4, -1), (2, 0, 1), (6, 4, 3)]:
        as_python(function, RNG.normal(size=length), RNG.normal(size=other), n)


def test_on_every_device(device):
    def attention(q, k, v):
        scores = q @ k.T / np.sqrt(q.shape[1])
        weights = np.exp(scores - scores.max(axis=-1, keepdims=True))
        return weights / weights.sum(axis=-1, keepdims=True) @ v

    as_python(attention, *RNG.normal(size=(3, 20, 8)), device=device)


def test_where_and_tensordot_give_arrays_even_with_no_axes():
    def shared(x):
        first, second = np.where(x[0] > 0, x[1], x[2]), np.tensordot(x, x, 1)
        again, once_more = first, second
        again += 1
        once_more *= 2
        return first + second, math.ldexp(x[1], len(x))

    as_python(shared, np.arange(3.0))


def test_einsum_promotes_open_dtypes_before_it_multiplies():
    @kg.kernel
    def chain(a: "[:, :]", b: "[:, :]", x: "[:]", y: "[:]"):  # noqa: F722
        y[:] = np.einsum("ij,jk,k->i", a, b, x)

    for n in (3, 0):
        a, b, x = np.full((2, 4), 100, np.int8), np.full((4, n), 100, np.int8), np.ones(n)
        assert list(kg.compile(chain, "cpu")(a=a, b=b, x=x, y=np.empty(2))) == [40_000 * n] * 2


def test_a_reshape_fixes_the_extent_that_it_cuts_up():
    def heads(x, w):
        batch, length, _ = x.shape
        parts = (x @ w).reshape(batch, length, 2, 3)
        return (parts @ w[:3]).reshape(batch, length, -1), x[:0].reshape(0, length, 9)

    as_python(heads, np.arange(60.0).reshape(2, 6, 5), np.arange(30.0).reshape(5, 6))
