"""Checking results, and timing two things in turns."""

import os
from importlib import import_module
from importlib.util import find_spec

import numpy as np
import scipy.sparse

import kernelgen as kg
from kernelgen import library

SECONDS = 0.15


def optional(module):
    return import_module(module) if find_spec(module) else None


def on_device(argument, device):
    if isinstance(argument, list | tuple):
        return [on_device(each, device) for each in argument]
    if scipy.sparse.issparse(argument):
        return library.CsrMatrix.of(argument).to_device(device)
    return kg.to_device(argument, device) if isinstance(argument, np.ndarray) else argument


def first(result):
    return result[0] if isinstance(result, tuple) else result


def check(what, got, wanted, tolerance):
    """`wanted` is numpy's or torch's, and the comparison is made where it lies."""
    got = first(got)
    if isinstance(wanted, np.ndarray | np.generic):
        got = np.asarray(got)
    else:
        torch = import_module("torch")
        if torch.is_tensor(got) or hasattr(got, "__cuda_array_interface__"):
            got = torch.from_dlpack(got)
        else:
            got = np.asarray(got)
            got = (
                torch.as_tensor(got.view(f"i{min(got.itemsize, 8)}"))
                .view(wanted.dtype)
                .to(wanted.device)
            )
    if got.shape != wanted.shape or got.dtype != wanted.dtype:
        raise ValueError(f"{what} is {got.dtype}{got.shape}, not {wanted.dtype}{wanted.shape}.")
    # Unsigned differences wrap round, so any difference is a large one.
    error, largest = float(abs(got - wanted).max()), float(abs(wanted).max())
    if not error <= tolerance * largest:
        raise ValueError(f"{what} is wrong: off by {error:g}, where elements reach {largest:g}.")


def race(ours, peer, device, seconds=None):
    """Time two functions in turns. The results are checked elsewhere."""

    def without_result():
        peer()

    return kg.benchmark(ours, {}, peer and without_result, device, seconds=seconds or SECONDS)


def bytes_moved(job, result):
    """Each input read once, and the output written once."""
    return sum(getattr(array, "nbytes", 0) for array in (*job.arguments.values(), first(result)))


def rate(workload, size, nbytes, seconds):
    if workload.flops:
        return f"{workload.flops(size) / seconds / 1e9:,.0f} GFLOP/s"
    return f"{nbytes / seconds / 1e9:,.{0 if nbytes > 1e11 * seconds else 1}f} GB/s"


def rows_at_once(memory):
    """A row that waits for its turn holds up to 6 GB."""
    return max(1, min(memory // (6 << 30), 2 * len(os.sched_getaffinity(0))))
