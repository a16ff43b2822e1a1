"""The gradient of a wave equation by its speed on the CPU, beside a forward run and beside JAX.

Run it with `python -m benchmarks.wave_gradient`.
"""

import argparse
import os
from functools import partial
from time import perf_counter

import numpy as np

import kernelgen as kg
from benchmarks.measure import check, optional
from benchmarks.tables import Table


def laplacian(u):
    return u[2:, 1:-1] + u[:-2, 1:-1] + u[1:-1, 2:] + u[1:-1, :-2] - 4 * u[1:-1, 1:-1]


def waves(c, pulse):
    """What a row of receivers records, from a source in their middle."""
    before, now, after = np.zeros_like(c), np.zeros_like(c), np.zeros_like(c)
    recorded = np.empty((len(pulse), c.shape[1]), c.dtype)
    for t in range(len(pulse)):
        after[1:-1, 1:-1] = (
            2 * now[1:-1, 1:-1] - before[1:-1, 1:-1] + c[1:-1, 1:-1] ** 2 * laplacian(now)
        )
        after[2, c.shape[1] // 2] += pulse[t]
        recorded[t] = after[2]
        before, now, after = now, after, before
    return recorded


def jax_gradient(jax, is_checkpointed):
    """With all its steps stored, or with stretches of 40 that are run again."""

    def gradient(c, pulse, seed):
        def run(c):
            def step(state, push):
                before, now = state
                inner = 2 * now[1:-1, 1:-1] - before[1:-1, 1:-1] + squared * laplacian(now)
                after = jax.numpy.pad(inner, 1).at[2, c.shape[1] // 2].add(push)
                return (now, after), after[2]

            def stretch(state, pushes):
                return jax.lax.scan(step, state, pushes)

            squared, start = c[1:-1, 1:-1] ** 2, (0 * c, 0 * c)
            if not is_checkpointed:
                return stretch(start, pulse)[1]
            recorded = jax.lax.scan(jax.checkpoint(stretch), start, pulse.reshape(-1, 40))[1]
            return recorded.reshape(seed.shape)

        return jax.vjp(run, c)[1](seed)[0]

    return jax.jit(gradient)


def in_turns(runs, rounds):
    seconds = {name: [] for name in runs}
    for _ in range(rounds):
        for name, run in runs.items():
            start = perf_counter()
            run()
            seconds[name].append(perf_counter() - start)
    return seconds


def measured(side, steps, dtype="float32", rounds=9):
    rng = np.random.default_rng(0)
    c = rng.uniform(0.3, 0.6, (side, side)).astype(dtype)
    pulse = rng.standard_normal(steps).astype(dtype)
    seed = rng.standard_normal((steps, side)).astype(dtype)

    knl, given = kg.jit(waves).plain(c, pulse), {"c": c, "pulse": pulse}
    seeded = given | {"d_recorded": seed}
    forward = kg.compile(kg.autoschedule(knl, "cpu", given), "cpu")
    backward = kg.compile(kg.autoschedule(kg.grad(knl, "c"), "cpu", seeded), "cpu")
    runs = {"forward": lambda: forward(**given), "gradient": lambda: backward(**seeded)}
    gradient = runs["gradient"]()
    seconds = in_turns(runs, rounds)
    # JAX comes last, since whatever runs just after it is slowed down.
    if jax := optional("jax"):
        jax.config.update("jax_enable_x64", True)
        for name, is_checkpointed in (("JAX", False), ("JAX, checkpointed", True)):
            rival = partial(jax_gradient(jax, is_checkpointed), c, pulse, seed)
            check(name, gradient, np.asarray(rival()), 1e-3)
            seconds |= in_turns({name: lambda rival=rival: rival().block_until_ready()}, 3)
    table = Table("run", "time", "forward runs")
    for name, times in seconds.items():
        ratio = float(np.median(times) / np.median(seconds["forward"]))
        table.add(name, (name, f"{np.median(times) * 1e3:.0f} ms", ratio))
    return table


def figures(small):
    table = measured(16, 40) if small else measured(512, 1000)
    return f"OMP_NUM_THREADS={os.environ['OMP_NUM_THREADS']}.\n\n{table}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--side", type=int, default=512)
    parser.add_argument("--steps", type=int, default=1000, help="a multiple of 40")
    parser.add_argument("--dtype", choices=["float32", "float64"], default="float32")
    parser.add_argument("--rounds", type=int, default=9)
    print(measured(**vars(parser.parse_args())))


if __name__ == "__main__":
    main()
