"""The public names of the layers up to the runtime. The library and compat are written in these.

The package itself offers them too, beside those of the layers above, which it loads on use.
"""

from kernelgen.analysis import printing as _printing  # noqa: F401 (it registers how kernels print)
from kernelgen.analysis.counts import Counts as Counts, count as count
from kernelgen.analysis.formulas import Formula as Formula
from kernelgen.errors import (
    ArgumentError as ArgumentError,
    BoundsError as BoundsError,
    DeviceError as DeviceError,
    DTypeError as DTypeError,
    KernelgenError as KernelgenError,
    LimitError as LimitError,
    ParseError as ParseError,
    ScheduleError as ScheduleError,
    TransformError as TransformError,
)
from kernelgen.frontend.declarations import (
    GlobalArg as GlobalArg,
    TemporaryVariable as TemporaryVariable,
    ValueArg as ValueArg,
)
from kernelgen.frontend.einsum import make_einsum as make_einsum
from kernelgen.frontend.make_kernel import make_kernel as make_kernel
from kernelgen.interpreter import interpret as interpret
from kernelgen.ir.instruction import Instruction as Instruction
from kernelgen.ir.kernel import Kernel as Kernel
from kernelgen.ir.tensor_cores import instructions as instructions
from kernelgen.lower.plan import verify as verify
from kernelgen.runtime.arrays import (
    DeviceArray as DeviceArray,
    empty as empty,
    pinned_empty as pinned_empty,
    to_device as to_device,
    zeros as zeros,
)
from kernelgen.runtime.compiled import CompiledKernel as CompiledKernel, compile as compile
from kernelgen.runtime.device import DeviceInfo as DeviceInfo
from kernelgen.runtime.devices import (
    device_info as device_info,
    devices as devices,
    synchronize as synchronize,
)
from kernelgen.targets.generate import (
    generate_source as generate_source,
    show_passes as show_passes,
)
from kernelgen.transforms.blocks import (
    cache_updates as cache_updates,
    group_blocks as group_blocks,
    persistent_blocks as persistent_blocks,
)
from kernelgen.transforms.composition import (
    fuse_kernels as fuse_kernels,
    rename_argument as rename_argument,
    to_batched as to_batched,
)
from kernelgen.transforms.data import (
    add_prefetch as add_prefetch,
    buffer_array as buffer_array,
    precompute as precompute,
)
from kernelgen.transforms.edges import zero_fill as zero_fill
from kernelgen.transforms.hoisting import (
    defer_loops as defer_loops,
    hoist_reduction as hoist_reduction,
    push_terms as push_terms,
)
from kernelgen.transforms.inlining import assignment_to_subst as assignment_to_subst
from kernelgen.transforms.inspection import ArrayAccess as ArrayAccess, accesses as accesses
from kernelgen.transforms.layout import (
    add_padding as add_padding,
    pad_array as pad_array,
    privatize_temporaries_with_inames as privatize_temporaries_with_inames,
    set_temporary_address_space as set_temporary_address_space,
    split_array_axis as split_array_axis,
    tag_array_axes as tag_array_axes,
)
from kernelgen.transforms.loops import (
    chunk_iname as chunk_iname,
    join_inames as join_inames,
    prioritize_loops as prioritize_loops,
    split_iname as split_iname,
    tag_inames as tag_inames,
    untag_inames as untag_inames,
)
from kernelgen.transforms.one_pass.fuse_reductions import fuse_reductions as fuse_reductions
from kernelgen.transforms.parameters import (
    add_dtypes as add_dtypes,
    assume as assume,
    assume_independent as assume_independent,
    fix_parameters as fix_parameters,
    specialize_sizes as specialize_sizes,
)
from kernelgen.transforms.pipeline import pipeline as pipeline
from kernelgen.transforms.recipes import map_to_grid as map_to_grid, tile as tile
from kernelgen.transforms.reductions import (
    privatize_updates as privatize_updates,
    split_reduction_inward as split_reduction_inward,
    split_reduction_outward as split_reduction_outward,
)
from kernelgen.transforms.renaming import (
    affine_map_inames as affine_map_inames,
    duplicate_inames as duplicate_inames,
    fuse_loops as fuse_loops,
    partition_iname as partition_iname,
    rename_iname as rename_iname,
)
from kernelgen.transforms.rules import expand_subst as expand_subst, extract_subst as extract_subst
from kernelgen.transforms.scans import (
    parallel_scan as parallel_scan,
    sequential_scan as sequential_scan,
)
from kernelgen.transforms.swizzle import swizzle as swizzle
from kernelgen.transforms.tensorize import tensorize as tensorize
from kernelgen.transforms.weights import round_weights as round_weights
