import copy
import pickle
import subprocess
import sys

import numpy as np
import pytest
from support import imported, need

import kernelgen as kg
from kernelgen import library

EACH = "{[i]: 0<=i<n}"
IJ = "{[i,j]: 0<=i<m and 0<=j<n}"
DENSE = kg.make_kernel(
    "{[i,j,k]: 0<=i<m and 0<=j<n and 0<=k<l}",
    "y[i,j] = sigmoid(gain*sum(k, x[i,k]*w[k,j]) + b[j])",
    [kg.GlobalArg("x"), kg.GlobalArg("w"), kg.GlobalArg("b"), kg.ValueArg("gain"), ...],
    name="dense",
)
SOFTMAX = kg.make_kernel(
    IJ,
    """
    for i
      top = max(j, x[i,j])
      scale = 1 / sum(j, exp(x[i,j] - top))
      y[i,j] = exp(x[i,j] - top) * scale
    end
    """,
)


@pytest.fixture
def torch():
    return imported("torch")


@pytest.fixture(params=["cpu", "cuda"])
def random(request, torch):
    need(request.param)
    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("this torch has no CUDA")
    torch.manual_seed(0)
    return lambda *shape: torch.randn(
        shape, dtype=torch.float64, device=request.param, requires_grad=True
    )


def test_gradcheck(torch, random):
    dense = kg.to_torch(DENSE)
    assert torch.autograd.gradcheck(
        lambda *a: dense(*a, 0.5), (random(3, 4), random(4, 5), random(5))
    )
    assert torch.autograd.gradcheck(kg.to_torch(SOFTMAX), (random(3, 6),))


def test_second_derivatives(torch, random):
    cube = kg.to_torch(kg.make_kernel("{[i]: 0<=i<n}", "y[i] = x[i]**2 * x[i+1]"))
    assert torch.autograd.gradgradcheck(cube, (random(5),))


def test_a_third_derivative(torch, random):
    sine, x = kg.to_torch(kg.make_kernel("{[i]: 0<=i<n}", "y[i] = sin(x[i])")), random(3)

    def third(y):
        for _ in range(3):
            (y,) = torch.autograd.grad((y * y).sum(), x, create_graph=True)
        return y

    torch.testing.assert_close(third(sine(x)), third(x.sin()))


def test_an_output_that_is_not_used_adds_no_nan(torch, random):
    function = kg.to_torch(kg.make_kernel("{[i]: 0<=i<n}", "y[i] = 2*x[i]; z[i] = sqrt(x[i])"))
    x = 0 * random(3)
    assert torch.autograd.grad(function(x).y.sum(), x)[0].tolist() == [2, 2, 2]


def test_gradients_through_an_updated_array(torch, random):
    knl = kg.make_kernel("{[i]: 0<=i<n}", "y[i+1] = y[i+1]*x[i] + x[i]; z[i] = y[i+1]**2")
    function = kg.to_torch(knl)
    assert torch.autograd.gradcheck(lambda x, y: tuple(function(x=x, y=y)), (random(3), random(4)))
    assert torch.autograd.gradcheck(lambda x: tuple(function(x=x)), (random(3),))


def test_scalars(torch):
    text, x = "y[i] = a*x[i]", torch.ones(3)
    function = kg.to_torch(kg.make_kernel("{[i]: 0<=i<n}", text))
    for a in (2, 2.0, np.float32(2), torch.tensor(2.0)):
        assert function(x=x, a=a).tolist() == [2, 2, 2]
    a = torch.tensor(2.0, requires_grad=True)
    with pytest.raises(kg.ArgumentError, match=r'no gradient.*GlobalArg\("a", shape=\(\)\)'):
        function(x=x, a=a)
    learnt = kg.make_kernel("{[i]: 0<=i<n}", text, [kg.GlobalArg("a", shape=()), ...])
    assert torch.autograd.grad(kg.to_torch(learnt)(x=x, a=a).sum(), a)[0] == 3


def test_it_can_be_copied_and_pickled(torch):
    softmax, x = kg.to_torch(SOFTMAX), torch.randn(3, 6)
    for again in (copy.deepcopy(softmax), pickle.loads(pickle.dumps(softmax))):
        torch.testing.assert_close(again(x), x.softmax(1))


def test_several_outputs_an_index_and_a_size(torch, random):
    knl = kg.make_kernel(IJ, "y[i,j] = x[at[i]]*j; s[i] = x[at[i]]**2")
    function, x = kg.to_torch(knl), random(4)
    at = torch.tensor([3, 0, 3], device=x.device)
    assert function(at=at, x=x, n=2).y.shape == (3, 2)
    assert torch.autograd.gradcheck(
        lambda x: tuple(function(at=at, x=x, n=2)), (x,), nondet_tol=1e-12
    )


def test_equal_gradients_are_one_tensor(torch, random):
    function = kg.to_torch(kg.make_kernel("{[i]: 0<=i<n}", "y[i] = sin(x[i] + r[i])"))
    x, r = random(4), random(4)
    assert len(set(map(id, torch.autograd.grad(function(x=x, r=r).sum(), (x, r))))) == 1
    for _ in range(2):
        function(x=x, r=r).sum().backward()
    for leaf in (x, r):
        torch.testing.assert_close(leaf.grad, 2 * (x + r).cos())


@pytest.mark.slow
@pytest.mark.parametrize(("depth", "saved"), [(2, 2), (20, 3)])
def test_the_sums_of_a_narrow_product_are_saved_only_if_it_is_deep(torch, random, depth, saved):
    domain = "{[i,j,k]: 0<=i<m and 0<=j<n and 0<=k<l}"
    function = kg.to_torch(kg.make_kernel(domain, "y[i,j] = tanh(sum(k, x[i,k]*w[k,j]))"), _plain)
    x, w = random(9, depth).half() / 4, random(depth, 8).half()
    y = function(x=x, w=w)
    assert len(y.grad_fn.saved_tensors) == saved
    got, want = (torch.autograd.grad(z.sum(), w)[0] for z in (y, (x.float() @ w.float()).tanh()))
    torch.testing.assert_close(got, want, atol=4e-3, rtol=4e-3)


def _plain(knl, device, sizes):
    return knl


def test_an_updated_array_is_left_as_it_was(torch, random):
    function = kg.to_torch(kg.make_kernel("{[i]: 0<=i<n}", "y[i] += x[i]"))
    x, y = random(4).detach(), random(4).detach()
    before = y.clone()
    assert torch.equal(function(x=x, y=y), x + before) and torch.equal(y, before)
    assert torch.equal(function(x), x)


@pytest.mark.slow
def test_it_is_a_well_formed_operator(torch, random):
    operator = kg.to_torch(SOFTMAX).operator
    assert set(torch.library.opcheck(operator, (random(3, 6), None, None)).values()) == {"SUCCESS"}


def test_tracers_and_modes_see_the_operator(torch, random):
    from torch.fx.experimental.proxy_tensor import make_fx

    softmax, x, other = kg.to_torch(SOFTMAX), random(3, 6), random(3, 6)

    def step(x, function=softmax):
        return torch.autograd.grad(function(x).square().sum(), x)[0]

    step(x)
    traced = make_fx(lambda x: step(x))(x)
    y, seed = softmax(x), other.detach()
    backward = make_fx(lambda seed: torch.autograd.grad(y, x, seed, retain_graph=True)[0])(
        x.detach()
    )
    within = torch.func.grad(lambda a: (a * torch.autograd.grad(y, x, seed)[0]).sum())(seed)
    torch.testing.assert_close(backward(seed), within)
    torch.testing.assert_close(traced(other), step(other, lambda x: x.softmax(1)))
    seen = []

    class Watcher(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            seen.append(str(function))
            return function(*args, **(kwargs or {}))

    with Watcher():
        softmax(x)
    assert any(name.startswith("kernelgen.") for name in seen)


@pytest.mark.filterwarnings("ignore:.*(performance drop|torch.jit)")
@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::torch.jit.TracerWarning")
def test_tracers_of_real_tensors_see_a_repeated_call(torch):
    from torch.fx.experimental.proxy_tensor import make_fx

    square, x = kg.jit("def square(x): return x*x"), torch.arange(4.0)
    direct = kg.compile(kg.make_kernel("{[i]: 0<=i<n}", "y[i] = x[i]"), "cpu")
    for trace in (lambda f: torch.jit.trace(f, x, check_trace=False), lambda f: make_fx(f)(x)):
        square(x), direct(x=x)
        assert torch.equal(trace(lambda t: square(t))(2 * x), 4 * x * x)
        with pytest.raises(kg.ArgumentError, match="to_torch"):
            trace(lambda t: direct(x=t))


def test_tensors_that_are_not_plain(torch, random):
    softmax, x = kg.to_torch(SOFTMAX), random(2, 3, 6).detach()
    torch.testing.assert_close(torch.vmap(softmax)(x), x.softmax(2))
    jacobians = (
        torch.autograd.functional.jacobian(function, x[0], vectorize=True)
        for function in (softmax, lambda x: x.softmax(1))
    )
    torch.testing.assert_close(*jacobians)
    negated = torch.complex(x[0], x[1]).conj().imag
    torch.testing.assert_close(softmax(negated), (-x[1]).softmax(1))
    assert softmax(x[0].to("meta")).shape == (3, 6)
    with torch.inference_mode():
        torch.testing.assert_close(softmax(x[0] + 1), x[0].softmax(1))


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize("transforms", ["hessian", "jacfwd jacfwd", "vmap jacrev"])
def test_function_transforms(torch, random, transforms):
    ours, w = kg.to_torch(kg.make_kernel(EACH, "y[i] = a*sin(x[i])*x[i+1]*w[i]")), random(2)
    functions = [lambda x: ours(x=x, w=w, a=2.0), lambda x: 2 * x[:-1].sin() * x[1:] * w]
    for name in reversed(transforms.split()):
        functions = list(map(getattr(torch.func, name), functions))
    x = random(4, 3) if "vmap" in transforms else random(3)
    torch.testing.assert_close(*(function(x) for function in functions))


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.slow
def test_forward_mode_over_a_backward_pass(torch, random):
    forward_ad, x, step = torch.autograd.forward_ad, random(3, 6), random(3, 6).detach()

    def hessian_times_step(softmax):
        with forward_ad.dual_level():
            dual = forward_ad.make_dual(x, step)
            (gradient,) = torch.autograd.grad(softmax(dual).square().sum(), dual)
            return forward_ad.unpack_dual(gradient).tangent

    got = hessian_times_step(kg.to_torch(SOFTMAX))
    torch.testing.assert_close(got, hessian_times_step(lambda x: x.exp() / x.exp().sum(1, True)))


@pytest.mark.slow
def test_autocast(torch):
    x, w, b = (torch.randn(shape, requires_grad=True) for shape in ((3, 4), (4, 5), (5,)))
    single = kg.to_torch(kg.add_dtypes(SOFTMAX, {"x": "float32"}))
    with torch.autocast("cpu"):
        y, low = kg.to_torch(DENSE)(x, w, b, 1.0), x @ w
        torch.testing.assert_close(single(low), low.float().softmax(1))
    want = (x.bfloat16().float() @ w.bfloat16().float() + b).sigmoid()
    torch.testing.assert_close(y, want)
    gradients = (torch.autograd.grad(each.sum(), w)[0] for each in (y, want))
    torch.testing.assert_close(*gradients, rtol=2e-2, atol=1e-2)


def test_an_update_in_place(torch, random):
    step = kg.to_torch(kg.make_kernel(EACH, "p[i] -= rate*g[i]**2"), inplace=True)
    p, g = random(4), random(4)
    want = p.detach() - 0.5 * g**2
    with torch.no_grad():
        assert step(p=p, g=g, rate=0.5) is p
    torch.testing.assert_close(p, want)
    assert torch.autograd.gradcheck(lambda p, g: step(p=p * 1, g=g, rate=0.5), (p, g))


def test_a_function_under_transforms(torch, random):
    @kg.jit
    def fill(x, out):
        out[1:] = np.cos(x[:-1])

    def loss(x):
        fill(x, out := x * x)
        return out.sum()

    x = random(3, 4)
    want = torch.cat([2 * x[:, :1] - x[:, :1].sin(), -x[:, 1:3].sin(), 0 * x[:, 3:]], 1)
    torch.testing.assert_close(torch.vmap(torch.func.grad(loss))(x), want)


@pytest.mark.slow
def test_repeated_calls_with_gradients(torch, random):
    product = kg.jit(lambda a, b, k: a[k:] * b[k:])
    a, b = random(3, 2), random(3, 2)
    for x, y, k in [(a, b, 1), (b, a, 1), (a, b, -1), (a, a, -1), (a, b, -1), (a, b[:, :1], -1)]:
        torch.testing.assert_close(product(x, y, k), x[k:] * y[k:])
    assert product(a, b, 0).requires_grad and not product(a.detach(), b.detach(), 0).requires_grad


@pytest.mark.parametrize(
    ("ours", "theirs", "shapes"),
    [
        (library.matmul, lambda a, b: a @ b, [(2, 1, 3, 4), (2, 4, 3)]),
        (lambda a: library.softmax(a, 1), lambda a: a.softmax(1), [(2, 3, 4)]),
    ],
)
def test_the_library_is_differentiable(torch, random, ours, theirs, shapes):
    inputs = [random(*shape) for shape in shapes]
    got, want = (
        (y := f(*inputs), torch.autograd.grad((y**3).sum(), inputs)) for f in (ours, theirs)
    )
    torch.testing.assert_close(got, want)


def test_a_tensor_is_not_truncated_to_an_integer(torch):
    args = ["x", kg.ValueArg("p", "int32"), ...]
    function = kg.to_torch(kg.make_kernel(IJ, "y[i,j] = p*x[i]", args))
    assert function(torch.ones(1), torch.tensor(2), n=torch.tensor(2)).tolist() == [[2, 2]]
    for numbers in ({"p": torch.tensor(2.5), "n": 2}, {"p": 2, "n": torch.tensor(2.5)}):
        with pytest.raises(kg.ArgumentError, match=r"2\.5"):
            function(torch.ones(1), **numbers)


def compiled_at_most(torch, times, function, **options):
    """`function` under torch.compile, which fails if it is traced more often."""
    torch.compiler.reset()
    compiled = torch.compile(function, fullgraph=True, backend="aot_eager", **options)
    return torch._dynamo.config.patch(cache_size_limit=times)(compiled)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [None, "float64"])
def test_changing_scalars_are_not_compiled_again(torch, random, dtype):
    args = [kg.ValueArg("rate", dtype), ...]
    scale = kg.to_torch(kg.make_kernel(IJ, "y[i,j] = (rate*x[i,j] + shift)*count", args))
    step = compiled_at_most(torch, 2, lambda x, r, c: scale(x=x, rate=r, shift=0.5, count=c))
    for count in range(2, 8):
        x, rate = random(2, 3), 0.1 / count
        torch.testing.assert_close(y := step(x, rate, count), (rate * x + 0.5) * count)
        torch.testing.assert_close(torch.autograd.grad(y.sum(), x)[0], 0 * x + rate * count)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("domain", "text"),
    [
        (IJ, "y[i] = sum(j, x[i,j]) - x[i,at[i]]"),
        (IJ, "y[i,j] = x[at[i],j]**2"),
        ("{[i,j]: 0<=i<m and 0<=j<n//2}", "y[i,j] = x[i,2*j] * x[i,n-1] * at[i]"),
    ],
)
def test_shapes_stay_dynamic(torch, random, domain, text):
    function = kg.to_torch(kg.make_kernel(domain, text))
    step = compiled_at_most(torch, 1, lambda x, at: function(x=x, at=at), dynamic=True)
    for rows in range(20, 24):
        x = random(rows, rows - 9)
        at = torch.arange(rows, device=x.device) % 3
        got, want = (
            (y, torch.autograd.grad(y.sum(), x)) for y in (step(x, at), function(x=x, at=at))
        )
        torch.testing.assert_close(got, want)


def test_an_input_that_changes_before_the_backward_pass_is_caught(torch, random):
    x = random(3, 6) * 2
    y = kg.to_torch(SOFTMAX)(x)
    x += 1
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.square().sum().backward()


@pytest.mark.slow
def test_compiled_whole_with_changing_sizes(torch, random):
    dense, softmax = kg.to_torch(DENSE), kg.to_torch(SOFTMAX)
    ours = torch.compile(
        lambda x, w, b: softmax(2 * dense(x, w, b, gain=0.5)).square().sum(), fullgraph=True
    )
    w, b = random(4, 5), random(5)
    for rows in range(3, 14):
        x = random(rows, 4)
        losses = ours(x, w, b), (2 * (0.5 * x @ w + b).sigmoid()).softmax(1).square().sum()
        got, want = ((loss, *torch.autograd.grad(loss, (x, w, b))) for loss in losses)
        torch.testing.assert_close(got, want)


@pytest.mark.slow
def test_functions_and_entries_are_compiled_whole(torch, random):
    @kg.jit
    def descend(p, g, rate):
        p -= rate * g

    energy = kg.jit(lambda x, scale: (np.tanh(x[1:] - x[:-1]) * scale).sum())

    def train(p, rate):
        descend(p, torch.func.grad(energy)(p, 2.0), rate)

    step = compiled_at_most(torch, 1, train, dynamic=True)
    for size in range(5, 9):
        ours = random(size).detach()
        train(eager := ours.clone(), 1 / size)
        if size % 2:
            energy(ours, 2.0)
        step(ours, 1 / size)
        torch.testing.assert_close(ours, eager)
    x = random(2, 3)
    y = compiled_at_most(torch, 1, lambda x: library.add(x, x[0]))(x)
    assert torch.autograd.grad(y.sum(), x)[0].tolist() == [[3, 3, 3], [1, 1, 1]]


TRAINING_STEP = """
import sys, torch, kernelgen as kg
function = kg.to_torch(kg.make_kernel("{[i]: 0<=i<n}", sys.argv[1]))
x = torch.arange(4.0, requires_grad=True)
y = torch.compile(lambda x: function(x), fullgraph=True)(x)
print(y.tolist(), torch.autograd.grad(y.sum(), x)[0].tolist())
"""


@pytest.mark.slow
def test_compiled_code_from_an_earlier_process(torch, tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    squares = "y[i] = x[i]**2", "[0.0, 1.0, 4.0, 9.0] [0.0, 2.0, 4.0, 6.0]"
    steps = "y[i] = x[i+1] - x[i]", "[1.0, 1.0, 1.0] [-1.0, 0.0, 0.0, 1.0]"
    for text, expected in (squares, squares, steps):
        command = [sys.executable, "-c", TRAINING_STEP, text]
        done = subprocess.run(command, capture_output=True, text=True)
        assert done.stdout.strip() == expected, done.stderr


def test_in_a_cuda_graph(torch):
    need("cuda")
    softmax, side = kg.to_torch(SOFTMAX), torch.cuda.Stream()
    x = torch.randn(40, 300, device="cuda", requires_grad=True)

    def step(function):
        y = function(x)
        return y.detach(), torch.autograd.grad(y.square().sum(), x)[0]

    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        step(softmax)
    torch.cuda.current_stream().wait_stream(side)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        captured = step(softmax)
    x.data.normal_()
    graph.replay()
    torch.testing.assert_close(captured, step(lambda x: x.softmax(1)))


def test_bad_calls(torch):
    with pytest.raises(kg.ArgumentError, match="takes x, w, b, gain"):
        kg.to_torch(DENSE)(torch.ones(2, 2), bias=1)
    with pytest.raises(kg.ArgumentError, match="axis 0 must be n"):
        kg.to_torch(DENSE)(torch.ones(2, 2), torch.ones(2, 2), torch.ones(3), 1.0)
    with pytest.raises(kg.ArgumentError, match="'x' must be a tensor, not ndarray"):
        kg.to_torch(SOFTMAX)(np.ones((2, 2)))
    with pytest.raises(kg.ArgumentError, match="on cpu and meta"):
        kg.to_torch(DENSE)(torch.ones(2, 2), torch.ones(2, 2), torch.ones(2, device="meta"), 1.0)
