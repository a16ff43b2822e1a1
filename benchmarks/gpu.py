"""The GPU's table. torch is the peer; without it, numpy checks the results."""

import warnings
from functools import partial
from typing import NamedTuple

import kernelgen as kg
from benchmarks import byte_products, references
from benchmarks.measure import (
    bytes_moved,
    check,
    on_device,
    optional,
    race,
    rate,
    rows_at_once,
)
from benchmarks.tables import Table, duration, failed
from benchmarks.turns import Failure, apart, in_turns
from benchmarks.workloads import SHAPES, random
from kernelgen import library
from kernelgen.runtime.devices import find_device


def torch_on(device):
    torch = optional("torch")
    if not (device.startswith("cuda") and torch and torch.cuda.is_available()):
        return None
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = False
    torch.backends.cudnn.benchmark = True
    warnings.filterwarnings("ignore", "Sparse ")
    return torch


def _as_tensors(torch, argument):
    """The same memory, so that both sides see the same data."""
    if isinstance(argument, list):
        return [_as_tensors(torch, each) for each in argument]
    if isinstance(argument, library.CsrMatrix):
        parts = _as_tensors(torch, [argument.indptr, argument.indices, argument.data])
        return torch.sparse_csr_tensor(*parts, argument.shape)
    is_array = isinstance(argument, kg.DeviceArray)
    return torch.from_dlpack(argument) if is_array else argument


class Gpu(NamedTuple):
    device: str
    name: str
    memory: int
    twin: str | None
    """The same GPU through OpenCL, if `device` is CUDA's."""

    @classmethod
    def first(cls):
        info = kg.device_info()
        same = (o.id for o in kg.devices() if o.name == info.name and o.target == "opencl")
        twin = next(same, None) if info.target == "cuda" else None
        return cls(info.id, info.name, info.memory, twin)


class Row:
    """Making one builds all its code, and calling it measures."""

    def __init__(self, gpu, workload, size):
        self.gpu, self.workload, self.size = gpu, workload, size
        self.torch = torch = torch_on(gpu.device)
        host = workload.arguments(size)
        arguments = on_device(host, gpu.device)
        self.job = workload.entry.prepare(*arguments)
        self.ours = partial(workload.entry, *arguments)
        # OpenCL cannot reach the tensor cores.
        same_schedule = gpu.twin and not any(s.mma for s in self.job.kernel.statements)
        self.twin = same_schedule and partial(workload.entry, *on_device(host, gpu.twin))
        self.peer = torch and partial(workload.torch_peer, torch, *_as_tensors(torch, arguments))
        self.reference = self.peer or partial(workload.host_peer, *host)
        wanted = self.reference()
        self.triton = None
        if torch and workload.beside_triton and optional("triton"):
            self.triton = partial(
                optional("benchmarks.with_triton").matmul, *_as_tensors(torch, arguments)
            )
            check(f"Triton's {workload.name}", self.triton(), wanted, workload.tolerance)
        self.nbytes = bytes_moved(self.job, wanted)
        check(workload.name, self.ours(), wanted, workload.tolerance)
        if self.twin:
            check(f"{workload.name} through OpenCL", self.twin(), wanted, workload.tolerance)
        del wanted
        self._make_room()

    def _make_room(self):
        for device in filter(None, (self.gpu.device, self.twin and self.gpu.twin)):
            find_device(device).empty_pool()
        if self.torch:
            self.torch.cuda.empty_cache()

    def _against_copy(self):
        """Beside a copy that moves as many bytes."""
        device = self.gpu.device
        source, target = (kg.empty(self.nbytes // 2, "uint8", device) for _ in range(2))
        return race(self.ours, lambda: target.set(source), device)

    def __call__(self):
        workload, size = self.workload, self.size
        timing = race(self.ours, self.peer, self.gpu.device)
        of_copy, of_torch = None, timing.speedup
        if workload.against_copy:
            timing = self._against_copy()
            of_copy = timing.speedup
        seconds = timing.time.median
        cells = (
            f"`{workload.entry.__name__}`, {workload.label.format(size)}",
            duration(timing.time),
            f"{timing.time.spread:.1%}",
            rate(workload, size, self.nbytes, seconds),
            of_copy,
            of_torch,
            self.triton and race(self.ours, self.triton, self.gpu.device).speedup,
            self.twin and seconds / race(self.twin, None, self.gpu.twin).time.median,
        )
        self._make_room()
        return cells


def _upload_and_preprocess(device):
    if not (cv2 := optional("cv2")):
        return lambda: "OpenCV is not installed, so `preprocess` was not timed with its upload."
    image = random(1024, 2048, 3, dtype="uint8")
    pinned = kg.pinned_empty(image.shape, image.dtype, device)
    pinned[...] = image
    sources = {"ordinary": image, "page-locked": pinned}
    planes = kg.empty((3, 1024, 2048), "float32", device)

    def ours(source):
        library.preprocess(source, out=planes)
        kg.synchronize(device)

    def peer():
        return references.normalised(cv2.cvtColor(image, cv2.COLOR_BGR2RGB))

    for source in sources.values():
        planes.set(0)
        ours(source)
        check("preprocess of one image", planes, peer(), 1e-5)

    def measure():
        timings = {name: race(partial(ours, s), peer, "cpu") for name, s in sources.items()}
        parts = (
            f"from {memory} memory {duration(timing.time)}, {timing.speedup:.2f} x"
            for memory, timing in timings.items()
        )
        return (
            "`preprocess` of one 1024 x 2048 image with its upload, beside OpenCV with numpy: "
            f"{'; '.join(parts)}."
        )

    return measure


def _calls(device):
    if not (torch := torch_on(device)):
        return lambda: "torch is not installed, so calls were not compared with its."
    a, b, y = on_device([random(256) for _ in range(3)], device)
    x0, x1, x2 = _as_tensors(torch, [a, b, y.copy()])
    add, peer = kg.compile(library.add.kernel(a, b), device), torch.add
    check("a tiny add", add(a=a, b=b, y=y), peer(x0, x1, out=x2), 0)

    def measure():
        kernel, entry = (
            race(ours, lambda: peer(x0, x1, out=x2), device)
            for ours in (lambda: add(a=a, b=b, y=y), lambda: library.add(a, b, y))
        )
        return (
            f"Calls a second on tiny device arrays, over those of `torch.add`: a compiled kernel "
            f"{kernel.speedup:.2f}, at {duration(kernel.time)} each; `library.add` "
            f"{entry.speedup:.2f}, at {duration(entry.time)}."
        )

    return measure


def _calls_on_tensors(device):
    if not (torch := torch_on(device)) or not optional("triton"):
        return lambda: "torch or Triton is not installed, so calls were not compared with Triton's."
    a, b, y, z = torch.rand(4, 256, device="cuda")
    add, peer = (
        kg.compile(library.add.kernel(*on_device([random(256)] * 2, device))),
        optional("benchmarks.with_triton").add,
    )
    peer[(1,)](a, b, z, 256, 256)
    check("a tiny add", add(a=a, b=b, y=y), z, 0)

    def measure():
        timing = race(lambda: add(a=a, b=b, y=y), lambda: peer[(1,)](a, b, z, 256, 256), device)
        return (
            f"Calls a second on tiny torch tensors, over Triton's: {timing.speedup:.2f}, "
            f"at {duration(timing.time)} each."
        )

    return measure


def _library_on_tensors(device):
    if not (torch := torch_on(device)):
        return lambda: "torch is not installed, so the library was not called on tensors."
    a, b = torch.rand(2, 16, 16, device="cuda")
    pairs = {
        "add": (lambda: library.add(a, b), lambda: torch.add(a, b)),
        "matmul": (lambda: library.matmul(a, b), lambda: torch.matmul(a, b)),
        "softmax": (lambda: library.softmax(a), lambda: torch.softmax(a, -1)),
    }
    for name, (ours, peer) in pairs.items():
        check(f"a tiny {name}", ours(), peer(), 1e-5)

    def measure():
        timings = {name: race(*pair, device) for name, pair in pairs.items()}
        parts = (f"`{n}` {t.speedup:.2f}, at {duration(t.time)}" for n, t in timings.items())
        return f"Calls of the library a second on tiny tensors, over torch's: {'; '.join(parts)}."

    return measure


def _training(device):
    if not torch_on(device):
        return lambda: "torch is not installed, so no network was trained."
    return optional("benchmarks.training").training(device)


def _softmax_with_gradient(device):
    if not (torch := torch_on(device)):
        return lambda: "torch is not installed, so no gradient was timed."
    x, seed = torch.randn(2, 32768, 4096, device="cuda")
    x.requires_grad_()
    fused = kg.to_torch(library.softmax.plain(random(2, 4096)))

    def both_ways(softmax):
        return torch.autograd.grad(softmax(x), x, seed)[0]

    check("softmax's gradient", both_ways(fused), both_ways(lambda x: x.softmax(1)), 1e-5)

    def measure():
        timing = race(partial(both_ways, fused), partial(both_ways, lambda x: x.softmax(1)), device)
        return (
            "Softmax of 32768 x 4096 float32 and its derived gradient, through `to_torch`, beside "
            f"eager torch: {timing.speedup:.2f}, at {duration(timing.time)}."
        )

    return measure


def _byte_products(device):
    if not (torch := torch_on(device)) or kg.device_info(device).capability < 89:
        return lambda: "8-bit products take torch, and a GPU of compute capability 8.9."
    return byte_products.note(torch, device)


NOTES = {
    "8 bits": _byte_products,
    "upload": _upload_and_preprocess,
    "calls": _calls,
    "calls on tensors": _calls_on_tensors,
    "library on tensors": _library_on_tensors,
    "gradient": _softmax_with_gradient,
    "training": _training,
}


def figures(workloads, small):
    """The section for the first GPU, or None if there is none."""
    gpu = apart(Gpu.first)
    if gpu.device == "cpu":
        return None
    # It is imported once, for all the rows' processes.
    torch = optional("torch") if gpu.device.startswith("cuda") else None
    tasks = {
        work.name: partial(Row, gpu, work, work.small if small else work.gpu)
        for work in workloads
        if work.gpu
    }
    tasks |= {name: partial(note, gpu.device) for name, note in NOTES.items()}
    table = Table("work", "time", "spread", "rate", "of a copy", "x torch", "x Triton", "OpenCL")
    notes = []
    for name, result in in_turns(tasks, rows_at_once(gpu.memory)):
        if name in NOTES:
            notes.append(f"{name} {failed(result)}" if isinstance(result, Failure) else result)
        else:
            table.add(name, result)
    if mean := table.mean_of("x torch", [work.name for work in SHAPES]):
        notes.append(f"bfloat16 products of the last five shapes, geometric mean: {mean:.2f}.")
    peer = f", beside torch {torch.__version__}" if torch else ""
    listed = "\n".join(f"- {note}" for note in notes)
    return f"{gpu.name} as `{gpu.device}`{peer}.\n\n{table}\n\n{listed}"
