"""Running a kernel over chunked Dask arrays: a task for each tile, with the halos that it reads."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from itertools import pairwise, product
from typing import Any

import numpy as np

from kernelgen.analysis import arguments
from kernelgen.analysis.sizes import shape_of, solve_sizes
from kernelgen.errors import ArgumentError, ScheduleError, import_optional
from kernelgen.interop.dask_layers import Layer
from kernelgen.interop.stages import split_into_stages
from kernelgen.interop.tile_tasks import Builder, check_chunk, once_ready, overlap
from kernelgen.interop.tiles import Stage
from kernelgen.interop.tilings import Tiling, cuts_of
from kernelgen.interop.time_loops import GhostZones, TimeLoop, is_chunked, time_loop_of
from kernelgen.ir import source
from kernelgen.ir.dtypes import dtype_name, kind, numpy_dtype
from kernelgen.ir.kernel import Kernel
from kernelgen.ir.variable import ArrayArgument, ValueArgument
from kernelgen.schedule.scheduler import Scheduler, autoschedule

_COMBINED = {"add": "sum", "multiply": "prod", "minimum": "min", "maximum": "max"}
_COMBINED |= {"logical_and": "all", "logical_or": "any"}
_EFFECTS = "kg.effects"
"""Among the arrays: a scalar that is ready once all assertions and prints so far have run."""


def to_dask(
    knl: Kernel, device: str | None = None, schedule: Scheduler = autoschedule
) -> Callable[..., Any]:
    """A function of keyword arguments, like `compile`'s, that takes and returns lazy Dask arrays.

    The loops that run along chunked axes are tiled. Each worker gives the kernel of a tile to
    `schedule(knl, device, sizes)` and compiles it, once, for `device` or else for its own default.
    """
    da = import_optional("dask.array", "dask")
    from dask.base import tokenize

    arguments.require_kernel(knl)
    builder = Builder(device, schedule, tokenize(schedule))

    def function(**given: Any) -> Any:
        args = arguments.check_names(knl, given)
        arrays, values, dtypes, typed = {}, {}, {}, knl
        for name, value in args.items():
            declared = knl.named[name]
            if isinstance(declared, ValueArgument) and isinstance(value, da.Array):
                value = _as_lazy_scalar(declared, value)
                typed = typed.with_variables(declared := ArrayArgument(name, declared.dtype))
            if isinstance(declared, ArrayArgument):
                arrays[name] = _as_dask(da, knl, name, value)
                dtypes[name] = dtype_name(arrays[name].dtype, f"'{name}'")
            elif isinstance(declared, ValueArgument):
                values[name], dtypes[name] = value, arguments.as_scalar(declared, value)[1]
            else:
                values[name] = arguments.as_size(name, value)
        stated = {name: values[name] for name in knl.sizes & values.keys()}
        values |= solve_sizes(typed, {name: array.shape for name, array in arrays.items()}, stated)
        stages = list(split_into_stages(arguments.with_call_dtypes(typed, dtypes)))
        chunks = {array.shape: array.chunks for array in arrays.values() if array.npartitions > 1}
        try:
            arrays = _run_stages(stages, arrays, values, builder, chunks)
        except ScheduleError:
            # The dependence may cross only the chunks that were given to a new array.
            arrays = _run_stages(stages, arrays, values, builder, {})
        outputs = [arrays[name] for name in knl.outputs]
        if _EFFECTS in arrays:
            outputs = _after(arrays[_EFFECTS], outputs)
        return arguments.result_maker(knl.outputs)(*outputs)

    return function


def _after(effects: Any, outputs: Sequence[Any]) -> list[Any]:
    if not outputs:
        effects.compute()
    return [
        each.map_blocks(once_ready, effects, meta=np.empty((0,) * each.ndim, each.dtype))
        for each in outputs
    ]


def _as_lazy_scalar(declared: ValueArgument, value: Any) -> Any:
    if value.ndim:
        raise ArgumentError(f"'{declared.name}' must be a number, not of shape {value.shape}.")
    if declared.dtype and not np.can_cast(value.dtype, numpy_dtype(declared.dtype), "same_kind"):
        raise ArgumentError(f"'{declared.name}' is declared {declared.dtype}, not {value.dtype}.")
    is_float = declared.dtype and kind(declared.dtype) in "fc"
    return value.astype(numpy_dtype(str(declared.dtype))) if is_float else value


def _as_dask(da: Any, knl: Kernel, name: str, value: Any) -> Any:
    if not isinstance(value, da.Array):
        return da.from_array(arguments.as_host_array(knl, name, value), chunks=-1)
    if np.isnan(value.size):
        raise ArgumentError(f"the chunks of '{name}' are unknown. Call compute_chunk_sizes().")
    meta = np.empty((0,) * value.ndim, value.dtype)
    return value.map_blocks(partial(check_chunk, name), dtype=value.dtype, meta=meta)


def _run_stages(
    stages: Sequence[Stage],
    arrays: Mapping[str, Any],
    values: Mapping[str, Any],
    builder: Builder,
    chunks: Mapping[tuple[int, ...], Any],
) -> dict[str, Any]:
    """An array that is made of nothing chunked gets the `chunks` for its shape."""
    import dask.array as da

    arrays = dict(arrays)
    for stage in stages:
        knl = stage.knl
        if all(arrays[name].npartitions == 1 for name in arrays if name in knl.named):
            for name in set(knl.outputs) - arrays.keys():
                if (shape := shape_of(knl, name, values)) in chunks:
                    dtype = numpy_dtype(str(knl.named[name].dtype))
                    arrays[name] = da.zeros(shape, dtype=dtype, chunks=chunks[shape])
        arrays |= _run_stage(stage, arrays, values, builder)
    return arrays


def _run_stage(
    stage: Stage, arrays: Mapping[str, Any], values: Mapping[str, Any], builder: Builder
) -> dict[str, Any]:
    """The arrays that it writes."""
    arrays = {name: arrays[name] for name in arrays if name in stage.knl.named or name == _EFFECTS}
    (nest,) = stage.knl.source.body
    is_empty = isinstance(nest, source.For) and stage.range_of(nest.iname, values) == range(0)
    if is_empty and arrays.keys() >= set(stage.knl.outputs):
        return {}
    cuts = cuts_of(stage, arrays, values)
    if cuts:
        with suppress(ScheduleError):
            return _Tiles(stage, cuts, arrays, values).outputs(builder)
    if any(array.npartitions > 1 for array in arrays.values()):
        loop = time_loop_of(stage, arrays, values)
        if loop and is_chunked(loop, arrays):
            with suppress(ScheduleError):
                return _run_time_loop(loop, arrays, builder)
    return _Tiles(stage, cuts, arrays, values).outputs(builder)


def _run_time_loop(loop: TimeLoop, arrays: Mapping[str, Any], builder: Builder) -> dict[str, Any]:
    zones = GhostZones(loop, arrays, builder)
    if count := zones.steps_to_an_exchange():
        return zones.run(arrays, count)
    lasting = {_EFFECTS, *(arg.name for arg in loop.knl.args)}
    for values in loop.steps:
        for stage in loop.stages:
            arrays = {**arrays, **_run_stage(stage, arrays, values, builder)}
        # What only the body has does not outlive a step.
        arrays = {name: array for name, array in arrays.items() if name in lasting}
    return {name: arrays[name] for name in (*loop.knl.outputs, _EFFECTS) if name in arrays}


class _Tiles:
    """One stage as a task for each tile."""

    def __init__(
        self,
        stage: Stage,
        cuts: Mapping[str, list[range]],
        arrays: Mapping[str, Any],
        values: Mapping[str, Any],
    ) -> None:
        self.arrays = {**arrays, **{new: arrays[old] for new, old in stage.copies if old in arrays}}
        self.cuts, self.tiling = cuts, Tiling(stage, list(cuts), values)
        self.owners = self.tiling.owners
        self.parts = {
            n: self._parts(n, shape_of(stage.knl, n, values)) for n in self.tiling.outputs
        }

    def _parts(self, name: str, shape: tuple[int, ...]) -> list[list[range]]:
        """Along each of an output's axes, a part for each tile of the loop that owns that axis.

        Of another axis that is chunked, as for a boundary, only what is written.
        """
        parts, old = [[range(extent)] for extent in shape], self.arrays.get(name)
        if old is not None and not self.owners[name].combined:
            for axis, (steps, reach) in enumerate(self.tiling.windows[name]):
                if not steps and old.numblocks[axis] > 1:
                    parts[axis] = [*overlap((reach,), (range(shape[axis]),))]
        first_tile = {iname: ranges[0] for iname, ranges in self.cuts.items()}
        for iname, axis in self.owners[name].axes.items():
            regions = (
                self.tiling.region(name, first_tile | {iname: cut}) for cut in self.cuts[iname]
            )
            starts = sorted(min(max(region[axis].start, 0), shape[axis]) for region in regions)
            parts[axis] = [range(*pair) for pair in pairwise([0, *starts[1:], shape[axis]])]
        return parts

    def _block(self, name: str, at: Mapping[str, int]) -> list[int]:
        """The output's chunk for the tile `at`."""
        windows = self.tiling.windows[name]
        block = [0] * len(windows)
        for iname, axis in self.owners[name].axes.items():
            steps, _ = windows[axis]
            block[axis] = len(self.cuts[iname]) - 1 - at[iname] if steps[iname] < 0 else at[iname]
        return block

    def outputs(self, builder: Builder) -> dict[str, Any]:
        # A partial result starts from zero; the old values are added once, at the end.
        in_parts = {name for name in self.parts if self.owners[name].combined}
        taken = {name: array for name, array in self.arrays.items() if name not in in_parts}
        layer = Layer(self.tiling.tile.knl, taken, builder, self.tiling.wrapped)
        for place in product(*(range(len(ranges)) for ranges in self.cuts.values())):
            at, blocks = dict(zip(self.cuts, place, strict=True)), {}
            for name, parts in self.parts.items():
                block, partials = self._block(name, at), [at[i] for i in self.owners[name].combined]
                region = tuple(along[n] for along, n in zip(parts, block, strict=True))
                blocks[name] = [*partials, *block], region
            ranges = {iname: self.cuts[iname][number] for iname, number in at.items()}
            run = self.tiling.run(ranges)
            # Old values get a buffer of their own, since they may lie far from what is written.
            windows = {name: (name, region) for name, (_, region) in run.windows.items()}
            layer.add_task(place, [run._replace(windows=windows)], blocks)
        results = {}
        if self.tiling.stage.has_effects:
            finished = layer.finished([len(ranges) for ranges in self.cuts.values()])
            results[_EFFECTS] = finished & self.arrays.get(_EFFECTS, True)
        return results | {n: self._array(layer, n, self.arrays.get(n)) for n in self.parts}

    def _array(self, layer: Layer, name: str, old: Any) -> Any:
        owners = self.owners[name]
        chunks = [(1,) * len(self.cuts[iname]) for iname in owners.combined]
        chunks += (tuple(map(len, parts)) for parts in self.parts[name])
        partials = layer.array(name, chunks)
        if not owners.combined:
            if old is None or old.shape == partials.shape:
                return partials
            new = old.copy()
            new[tuple(slice(parts[0].start, parts[-1].stop) for parts in self.parts[name])] = (
                partials
            )
            return new
        # Dask's own reductions are trees.
        combine = getattr(partials, _COMBINED[owners.update])
        result = combine(axis=tuple(range(len(owners.combined)))).astype(partials.dtype)
        return result if old is None else result + old
