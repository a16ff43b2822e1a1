"""A random kernel under a random chain of transforms. A seed fixes all of it."""

from contextlib import suppress
from copy import deepcopy
from random import Random

import numpy as np
from properties.random_kernels import (
    Chooser,
    KernelText,
    ProductText,
    SoftmaxText,
    random_dtypes,
    random_inputs,
)

import kernelgen as kg
from kernelgen.ir.expr import Rule, walk
from kernelgen.ir.variable import Accumulator, Control, ScanTotal, Staged, UserTemporary

TAGS = ("g.0", "g.1", "l.0", "l.1", "unr", "ilp", "vec", "l.auto")
STEPS = {
    **dict.fromkeys(("split", "prefetch", "precompute", "inline", "scan"), 6),
    **dict.fromkeys(("to_grid", "reorder", "pipeline", "layout", "push"), 4),
    **dict.fromkeys(("tag", "buffer", "join", "chunk", "skew", "fission", "fusion"), 2),
    **dict.fromkeys(("space", "reduction", "privatize", "rules", "recipe", "zero_fill"), 2),
    **dict.fromkeys(("blocks", "promise", "fix", "rename", "batch"), 1),
}
"""How often each of `Chain`'s methods is drawn."""


def outputs_of(knl, result):
    return dict(zip(knl.outputs, result if len(knl.outputs) > 1 else [result], strict=True))


def meaning_of(knl):
    """The function from all arguments to all arguments after the call."""

    def run(args):
        given = {name: deepcopy(args[name]) for name in args if name in knl.named}
        return args | outputs_of(knl, kg.interpret(knl, **given))

    return run


def random_chain(seed):
    random = Random(seed)
    if seed % 10 == 9:
        text = ProductText(random)
        chain = Chain(random, text, knl := text.kernel(), text.inputs(knl))
        if text.has_rule and seed % 40 == 9:
            chain.apply(kg.round_weights)
        else:
            chain.schedule_product(text)
        chain.extend(random.randint(0, 2))
        return chain
    if seed % 20 == 7:
        text = SoftmaxText(random)
        chain = Chain(random, text, knl := text.kernel(), text.inputs(knl))
        across = chain.pick(None, {"i": 2}, {"i": 4, "j": 4})
        with suppress(kg.KernelgenError):
            chain.apply(kg.fuse_reductions, "k", 4, across=across, pieces=chain.pick(1, 1, 3))
        chain.extend(random.randint(0, 2))
        return chain
    dtypes = random_dtypes(random)
    inputs, text = random_inputs(random, dtypes), KernelText(random, dtypes)
    chain = Chain(random, text, text.kernel(), inputs)
    if seed % 10 == 8:
        # Loops of one name get fused, so the second kernel's mostly have the first's names.
        text = KernelText(random, dtypes, random.choice(["", "", "w"]))
        second = Chain(random, text, text.kernel(), inputs)
        for part in (chain, second):
            part.extend(random.randint(0, 2), without=("fix", "rename", "batch"))
        chain.fuse_with(second)
    chain.extend(random.randint(1, 5))
    return chain


class Chain(Chooser):
    """`knl` on `inputs` should give `meaning(inputs)`, which only runs untransformed kernels."""

    def __init__(self, random, text, knl, inputs):
        super().__init__(random)
        self.knl, self.inputs, self.meaning = knl, inputs, meaning_of(knl)
        self.script, self.transforms = [str(text)], []

    def apply(self, transform, *args, **options):
        self.script.append(f"{transform.__name__}(knl, *{args!r}, **{options!r})")
        try:
            self.knl = transform(self.knl, *args, **options)
        except kg.KernelgenError:
            self.script.pop()
            raise
        except Exception as error:
            error.add_note("\n".join(self.script))
            raise
        self.transforms.append(transform.__name__)

    def extend(self, count, without=()):
        """Take `count` more steps, unless too many are refused."""
        weights = {step: weight for step, weight in STEPS.items() if step not in without}
        goal = len(self.transforms) + count
        for step in self.random.choices(list(weights), list(weights.values()), k=4 * count):
            in_loops = [s for s in self.knl.statements if set(s.inames) & set(self.knl.inames)]
            if len(self.transforms) >= goal or not in_loops:
                return
            self.statement = self.pick(*in_loops)
            self.inames = [iname for iname in self.statement.inames if iname in self.knl.inames]
            untagged = [iname for iname in self.inames if iname not in self.knl.tags]
            self.iname = self.pick(*untagged or self.inames)
            with suppress(kg.KernelgenError):
                getattr(self, step)()

    def temporary(self, accepts):
        return self.pick(*[t.name for t in self.knl.temporaries if accepts(t)] or ["none"])

    def staged(self):
        return self.temporary(lambda t: isinstance(t, Staged))

    def sweep(self):
        return self.pick(None, self.inames[-1:], self.some(self.inames, 2))

    def fill_tag(self):
        return self.pick("l.auto", "l.auto", None)

    # Loops

    def to_grid(self):
        taken = {self.knl.tags.get(iname) for iname in self.inames}
        axis = next((k for k in (0, 1) if not taken & {f"g.{k}", f"l.{k}"}), 2)
        tags = {"outer_tag": f"g.{axis}", "inner_tag": f"l.{axis}"}
        self.apply(kg.split_iname, self.iname, self.pick(4, 2, 3, 32), **tags)

    def split(self):
        options = {
            "outer_tag": self.pick(None, None, None, "g.0", "g.1"),
            "inner_tag": self.pick(None, "l.0", "l.1", "unr", "ilp", "vec"),
            "slabs": self.pick(*[(0, 0)] * 5, (0, 1), (1, 1)),
        }
        self.apply(kg.split_iname, self.iname, self.pick(4, 2, 3, 1), **options)

    def tag(self):
        if self.knl.tags and self.pick(False, False, True):
            self.apply(kg.untag_inames, self.pick(*self.knl.tags))
        else:
            self.apply(kg.tag_inames, {self.iname: self.pick(*TAGS)})

    def reorder(self):
        self.apply(kg.prioritize_loops, self.some(self.inames, 3))

    def join(self):
        self.apply(kg.join_inames, self.inames[-2:], within=f"id:{self.statement.id}")

    def chunk(self):
        self.apply(kg.chunk_iname, self.iname, self.pick(2, 3), outer_tag=self.pick(None, "g.0"))

    def skew(self):
        new, other = self.iname + "s", self.pick(*self.inames)
        shift = "n" if other == self.iname else other
        value = self.pick("I + " + shift, "3 - I", "2*I - 5", "-I").replace("I", self.iname)
        self.apply(kg.affine_map_inames, self.iname, new, [f"{new} = {value}"])

    def fission(self):
        if self.pick(False, False, True):
            limit = self.pick(1, 2, *self.inames)
            self.apply(kg.partition_iname, self.iname, f"{self.iname} < {limit}")
        elif self.pick(False, False, True):
            self.apply(kg.defer_loops, self.inames[-1], self.iname)
        else:
            self.apply(kg.duplicate_inames, self.iname, f"id:{self.statement.id}")

    def fusion(self):
        other = self.pick(*self.knl.inames)
        self.apply(kg.rename_iname, self.iname, other, existing_ok=True)
        if self.pick(False, True):
            self.apply(kg.fuse_loops, other)

    def recipe(self):
        inames = self.some(self.inames, 2)
        if self.pick(False, True):
            self.apply(kg.tile, inames, [self.pick(2, 3, 4) for _ in inames])
        else:
            self.apply(kg.map_to_grid, inames, [self.pick(2, 4) for _ in inames])

    def blocks(self):
        self.apply(self.pick(kg.group_blocks, kg.persistent_blocks), self.pick(1, 2, 3))

    def reduction(self):
        if self.statement.atomic and self.pick(False, True):
            self.apply(kg.cache_updates, self.statement.target.array, self.pick(4, 64))
        elif self.statement.atomic:
            self.apply(kg.privatize_updates, self.iname)
        if self.pick(False, False, True):
            self.apply(kg.hoist_reduction, self.inames[-1], self.iname)
        self.apply(
            self.pick(kg.split_reduction_inward, kg.split_reduction_outward), self.inames[-1]
        )

    def push(self):
        terms = [iname for iname in self.inames if iname.startswith("q")]
        self.apply(kg.push_terms, self.pick(*terms or self.inames), self.iname)

    def scan(self):
        scans = [iname for iname in self.knl.inames if iname.startswith("s")]
        iname = self.pick(*scans or self.inames)
        if self.pick(False, True):
            self.apply(kg.sequential_scan, iname)
        else:
            tiles = {"threads": self.pick(2, 4), "per_thread": self.pick(1, 3)}
            self.apply(kg.parallel_scan, iname, outer_tag=self.pick("g.0", None), **tiles)

    # Data

    def prefetch(self):
        hidden = Accumulator | Control | ScanTotal
        reads = sorted(n for n in self.statement.reads if not isinstance(self.knl.named[n], hidden))
        self.apply(
            kg.add_prefetch, self.pick(*reads or "x"), self.sweep(), default_tag=self.fill_tag()
        )

    def buffer(self):
        array = self.pick(*self.knl.outputs)
        self.apply(kg.buffer_array, array, self.sweep(), default_tag=self.fill_tag())

    def precompute(self):
        uses = [
            (s, e.name) for s in self.knl.statements for e in walk(s.value) if isinstance(e, Rule)
        ]
        if uses:
            statement, rule = self.pick(*uses)
            self.inames = [i for i in statement.inames if i in self.knl.inames] or self.inames
            self.apply(kg.precompute, rule, self.sweep(), default_tag=self.fill_tag())

    def inline(self):
        self.apply(kg.assignment_to_subst, self.temporary(lambda t: isinstance(t, UserTemporary)))

    def rules(self):
        if self.pick(False, False, True):
            self.apply(kg.expand_subst)
        else:
            template = self.pick("2*x[w]", "3*x[w]", "x[w]", "bytes[w]", "3*w", "w % 509")
            self.apply(kg.extract_subst, f"e{len(self.transforms)}", template, "w")

    def pipeline(self):
        via = self.pick("registers", "registers", "async", "tma")
        self.apply(kg.pipeline, self.staged(), self.pick(1, 2, 3), via=via)

    def zero_fill(self):
        self.apply(kg.zero_fill, self.staged())

    def space(self):
        name = self.temporary(lambda t: not isinstance(t, Control))
        self.apply(kg.set_temporary_address_space, name, self.pick("private", "local", "global"))

    def privatize(self):
        self.apply(kg.privatize_temporaries_with_inames, self.iname)

    def layout(self):
        arrays = [t for t in self.knl.temporaries if t.shape]
        array = self.pick(*arrays or [self.knl.named[self.knl.outputs[0]]])
        axes = self.random.sample(range(len(array.shape)), len(array.shape))
        choices = [
            (kg.pad_array, self.pick(1, 3)),
            (kg.add_padding, axes[0], 32),
            (kg.tag_array_axes, ",".join(f"N{axis}" for axis in axes)),
        ]
        if arrays:
            choices += [(kg.split_array_axis, axes[0], self.pick(2, 3)), (kg.swizzle,)]
        transform, *args = self.pick(*choices)
        self.apply(transform, array.name, *args)

    def schedule_product(self, text):
        """Tiles of both factors, for tensor cores or for loops without guards."""
        is_half = text.dtype in ("float16", "bfloat16")
        instruction = self.pick("mma", "mma", "wgmma" if is_half else "mma", None)
        tiles = {"mma": (16, 8, 16), "wgmma": (64, 16, 16), None: (2, 3, 4)}[instruction]
        for iname, length, tag in zip("ijk", tiles, ("g.1", "g.0", None), strict=True):
            self.apply(kg.split_iname, iname, length * self.pick(1, 1, 2), outer_tag=tag)
        inner, order = "i_inner,j_inner,k_inner", "i_outer,j_outer,k_outer"
        with suppress(kg.KernelgenError):
            if not instruction:
                self.apply(kg.prioritize_loops, f"{order},{inner}")
            if text.has_rule:
                self.apply(kg.precompute, "r", inner, temporary_name="left")
            else:
                self.apply(kg.add_prefetch, "x", inner, temporary_name="left")
            self.apply(kg.add_prefetch, "y", inner, temporary_name="right")
            if instruction == "wgmma" or (is_half and instruction and self.pick(False, True)):
                self.apply(kg.swizzle, "left,right")
            if instruction:
                self.apply(kg.tensorize, inner, instruction)
            else:
                self.apply(kg.zero_fill, "left,right")
            if via := self.pick(None, "registers", "async", "tma"):
                self.apply(kg.pipeline, "left,right", self.pick(2, 3), via=via)

    # The kernel's arguments

    def promise(self):
        """Only what is true."""
        if self.pick(False, False, True):
            self.apply(kg.specialize_sizes, {"n": self.pick(5, 9, self.inputs.get("n", 1))})
        elif self.pick(False, True):
            self.apply(kg.assume, self.pick("n < 99", f"m mod 2 = {self.inputs.get('m', 0) % 2}"))
        else:
            kg.verify(kg.tag_inames(self.knl, {self.iname: "g.2"}))
            self.apply(kg.assume_independent, self.iname)

    def fix(self):
        name = self.pick("n", "m", "count", "rate", "dtype")
        if name == "dtype":
            self.apply(kg.add_dtypes, {"ends": "int64"})
        elif name in self.inputs:
            fixed, meaning = {name: self.inputs[name]}, self.meaning
            self.apply(kg.fix_parameters, **fixed)
            self.inputs = {key: value for key, value in self.inputs.items() if key != name}
            self.meaning = lambda args: meaning(args | fixed)

    def rename(self):
        old, meaning = self.pick("x", "a"), self.meaning
        self.apply(kg.rename_argument, old, new := f"{old}_new")

        def renamed(args, before, after):
            return {after if name == before else name: value for name, value in args.items()}

        self.inputs = renamed(self.inputs, old, new)
        self.meaning = lambda args: renamed(meaning(renamed(args, new, old)), old, new)

    def batch(self):
        names, meaning = self.knl.outputs, self.meaning
        self.apply(kg.to_batched, 2, names, sequential=self.pick(False, True))
        self.inputs = self.inputs | {n: np.stack([self.inputs[n], -self.inputs[n]]) for n in names}

        def batched(args):
            parts = [meaning(args | {name: args[name][at] for name in names}) for at in (0, 1)]
            return args | {name: np.stack([part[name] for part in parts]) for name in names}

        self.meaning = batched

    def fuse_with(self, second):
        meaning = self.meaning
        with suppress(kg.KernelgenError):
            self.knl = kg.fuse_kernels([self.knl, second.knl], ["", "_second"])
            self.meaning = lambda args: second.meaning(meaning(args))
            self.script += ["fuse_kernels with:", *second.script, "and then:"]
            self.transforms += [*second.transforms, "fuse_kernels"]
