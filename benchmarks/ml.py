"""Language-model kernels, each beside plain torch. suites.py runs them.

`inputs(device, scale)` gives a call's keywords: tiny at scale 0, and up to a model's at scale 1.
`reference` returns the outputs in the kernel's order, and changes no input.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F

import kernelgen as kg

BF, F32 = torch.bfloat16, torch.float32


class Case(NamedTuple):
    name: str
    kernel: Callable
    inputs: Callable
    reference: Callable


CASES: list[Case] = []


def case(name, domain, text, dtypes, inputs, reference, args=None, fixed=None):
    def kernel():
        knl = kg.make_kernel(domain, text, args, name=name)
        return kg.add_dtypes(kg.fix_parameters(knl, **fixed) if fixed else knl, dtypes)

    def seeded(device, scale):
        torch.manual_seed(0)
        return inputs(Maker(device, scale))

    CASES.append(Case(name, kernel, seeded, reference))


class Maker(NamedTuple):
    device: str
    scale: float

    def size(self, tiny, real):
        if isinstance(real, tuple):
            return tuple(map(self.size, tiny, real))
        return round(tiny * (real / tiny) ** self.scale)

    def randn(self, *shape, dtype=BF, std=1.0):
        return (std * torch.randn(*shape, device=self.device)).to(dtype)

    def randint(self, low, high, *shape, dtype=torch.int64):
        return torch.randint(low, high, shape, device=self.device, dtype=dtype)


def rows(t):
    return t.size((5, 37), (16384, 4096))


ROWS = "{[i,j,k]: 0<=i<m and 0<=j,k<n}"


case(
    "softmax",
    ROWS,
    """
    for i
        top = max(k, float32(x[i,k]))
        total = sum(k, exp(x[i,k] - top))
        y[i,j] = exp(x[i,j] - top)/total
    end
    """,
    {"x,y": "bfloat16"},
    lambda t: {"x": t.randn(*rows(t))},
    lambda x: torch.softmax(x, -1),
)


case(
    "layer_norm",
    ROWS,
    """
    for i
        mean = sum(k, float32(x[i,k]))/n
        rstd = rsqrt(sum(k, (x[i,k] - mean)**2)/n + 1e-5)
        y[i,j] = (x[i,j] - mean)*rstd*w[j] + b[j]
    end
    """,
    {"x,w,b,y": "bfloat16"},
    lambda t: {"x": t.randn(*rows(t)), "w": t.randn(rows(t)[1]), "b": t.randn(rows(t)[1])},
    lambda x, w, b: F.layer_norm(x, w.shape, w, b, 1e-5),
)


case(
    "add_rms_norm",
    ROWS,
    """
    for i
        rstd = rsqrt(sum(k, float32(x[i,k] + r[i,k])**2)/n + 1e-6)
        h[i,j] = x[i,j] + r[i,j]
        y[i,j] = h[i,j]*rstd*w[j]
    end
    """,
    {"x,r,w,h,y": "bfloat16"},
    lambda t: {"x": t.randn(*rows(t)), "r": t.randn(*rows(t)), "w": t.randn(rows(t)[1])},
    lambda x, r, w: (x + r, F.rms_norm(x + r, w.shape, w, 1e-6)),
)


case(
    "swiglu",
    "{[i,j]: 0<=i<m and 0<=j<n}",
    "y[i,j] = float32(a[i,j])*sigmoid(float32(a[i,j]))*b[i,j]",
    {"a,b,y": "bfloat16"},
    lambda t: {n: t.randn(*t.size((5, 37), (8192, 14336))) for n in "ab"},
    lambda a, b: F.silu(a) * b,
)


def cross_entropy_inputs(t):
    m, n = t.size((7, 53), (4096, 128256))
    target = t.randint(0, n, m)
    target[::5] = -100
    return {"x": t.randn(m, n), "target": target}


case(
    "cross_entropy",
    "{[i,k]: 0<=i<m and 0<=k<n}",
    """
    for i
        top = max(k, float32(x[i,k]))
        lse = top + log(sum(k, exp(x[i,k] - top)))
        loss[i] = lse - x[i,target[i]] if target[i] != -100 else 0
    end
    """,
    {"x": "bfloat16", "target": "int64", "loss": "float32"},
    cross_entropy_inputs,
    lambda x, target: F.cross_entropy(x.float(), target, reduction="none"),
)


def bag_inputs(t):
    vocabulary, d, bags, mean = t.size((50, 12, 6, 3), (1_000_000, 128, 16384, 32))
    offsets = F.pad(torch.randint(0, 2 * mean + 1, (bags,)).cumsum(0), (1, 0))
    index, offsets = t.randint(0, vocabulary, int(offsets[-1])), offsets.to(t.device)
    return {"table": t.randn(vocabulary, d, dtype=F32), "index": index, "offsets": offsets}


case(
    "embedding_bag",
    ["{[b,d]: 0<=b<B and 0<=d<D}", "{[k]: offsets[b] <= k < offsets[b+1]}"],
    "y[b,d] = sum(k, table[index[k],d])",
    {"table": "float32", "index,offsets": "int64"},
    bag_inputs,
    lambda table, index, offsets: F.embedding_bag(
        index, table, offsets, mode="sum", include_last_offset=True
    ),
)


def adam_inputs(t):
    p, g, m, v = (t.randn(t.size(1001, 1 << 26), dtype=F32) for _ in range(4))
    return {"p": p, "g": g, "m": m, "v": v.abs(), "lr": 0.1, "c1": 1 - 0.9**3, "c2": 1 - 0.999**3}


def adam(p, g, m, v, lr, c1, c2):
    m, v = 0.9 * m + 0.1 * g, 0.999 * v + 0.001 * g * g
    return m, v, p * (1 - 0.01 * lr) - lr * (m / c1) / ((v / c2).sqrt() + 1e-8)


case(
    "adam",
    "{[i]: 0<=i<n}",
    """
    m[i] = 0.9*m[i] + 0.1*g[i]
    v[i] = 0.999*v[i] + 0.001*g[i]**2
    p[i] = p[i]*(1 - 0.01*lr) - lr*(m[i]/c1)/(sqrt(v[i]/c2) + 1e-8)
    """,
    {"p,g,m,v,lr,c1,c2": "float32"},
    adam_inputs,
    adam,
    ["m", "v", "p", ...],
)


MATMUL = "{[i,j,k]: 0<=i<M and 0<=j<N and 0<=k<K}"


def dense_inputs(t):
    m, n, k = t.size((19, 21, 40), (8192, 14336, 4096))
    return {"x": t.randn(m, k), "w": t.randn(n, k, std=k**-0.5), "b": t.randn(n)}


case(
    "linear_bias_gelu",
    MATMUL,
    """
    gelu(z) := 0.5*z*(1 + erf(z*0.7071067811865476))
    y[i,j] = gelu(float32(sum(k, x[i,k]*w[j,k])) + b[j])
    """,
    {"x,w,b,y": "bfloat16"},
    dense_inputs,
    lambda x, w, b: F.gelu(F.linear(x, w, b)),
)


def grouped_inputs(t):
    g, m, n, k = t.size((3, 17, 11, 20), (8, 8192, 2048, 2048))
    offsets = F.pad(t.randint(0, m, g - 1).sort().values, (1, 1))
    offsets[-1] = m
    return {"x": t.randn(m, k), "w": t.randn(g, k, n, std=k**-0.5), "offsets": offsets}


def grouped(x, w, offsets):
    return torch.cat(
        [part @ each for part, each in zip(x.split(offsets.diff().tolist()), w, strict=True)]
    )


case(
    "grouped_gemm",
    ["{[g,j,k]: 0<=g<G and 0<=j<N and 0<=k<K}", "{[i]: offsets[g] <= i < offsets[g+1]}"],
    """
    for g, i, j
        y[i,j] = sum(k, x[i,k]*w[g,k,j])
    end
    """,
    {"x,w,y": "bfloat16", "offsets": "int64"},
    grouped_inputs,
    grouped,
    [kg.GlobalArg("x", shape="M,K"), kg.GlobalArg("y", shape="M,N"), ...],
)


def int8_inputs(t):
    m, n, k = t.size((5, 21, 40), (4096, 4096, 4096))
    q = t.randint(-127, 128, n, k, dtype=torch.int8)
    return {"x": t.randn(m, k), "q": q, "scale": t.randn(n, std=k**-0.5 / 64)}


case(
    "int8_weight_matmul",
    MATMUL,
    "y[i,j] = sum(k, x[i,k]*bfloat16(q[j,k]))*scale[j]",
    {"x,scale,y": "bfloat16", "q": "int8"},
    int8_inputs,
    lambda x, q, scale: F.linear(x, q.to(x.dtype)) * scale,
)


def attention_inputs(t):
    return {n: t.randn(*t.size((3, 19, 64), (32, 2048, 64))) for n in "qkv"}


def attention(q, k, v):
    return F.scaled_dot_product_attention(q[None], k[None], v[None], is_causal=True)[0]


CAUSAL = "{[h,i,j,d,e]: 0<=h<H and 0<=i<T and 0<=j<=i and 0<=d,e<64}"


case(
    "attention_naive",
    CAUSAL,
    """
    for h, i, j
        <float32> s[h,i,j] = sum(d, q[h,i,d]*k[h,j,d])*0.125
    end
    for h, i
        top = max(j, s[h,i,j])
        total = sum(j, exp(s[h,i,j] - top))
        <bfloat16> p[h,i,j] = exp(s[h,i,j] - top)/total
    end
    for h, i, e
        o[h,i,e] = sum(j, p[h,i,j]*v[h,j,e])
    end
    """,
    {"q,k,v,o": "bfloat16"},
    attention_inputs,
    attention,
)


def paged_inputs(t):
    b, h, pages = t.size((2, 8, 3), (32, 32, 128))
    return {
        "q": t.randn(b, h, 128),
        "kc": t.randn(b * pages, 16, h // 4, 128),
        "vc": t.randn(b * pages, 16, h // 4, 128),
        "table": torch.randperm(b * pages, device=t.device).int().view(b, pages),
        "length": t.randint(8 * pages, 16 * pages + 1, b, dtype=torch.int32),
    }


def paged(q, kc, vc, table, length):
    k, v = (cache[table.long()].flatten(1, 2).transpose(1, 2) for cache in (kc, vc))
    mask = (torch.arange(k.shape[2], device=q.device) < length[:, None])[:, None, None]
    return F.scaled_dot_product_attention(q[:, :, None], k, v, mask, enable_gqa=True)[:, :, 0]


case(
    "paged_decode",
    "{[b,h,t,d,e]: 0<=b<B and 0<=h<4*G and 0<=t<16*P and 0<=d,e<128}",
    """
    for b, h, t
        <float32> s[b,h,t] = (sum(d, float32(q[b,h,d])*kc[table[b,t//16],t%16,h//4,d])*128**-0.5
                              if t < length[b] else -inf)
    end
    for b, h
        top = max(t, s[b,h,t])
        total = sum(t, exp(s[b,h,t] - top))
        <float32> p[b,h,t] = exp(s[b,h,t] - top)/total
    end
    for b, h, e
        o[b,h,e] = sum(t, p[b,h,t]*vc[table[b,t//16],t%16,h//4,e] if t < length[b] else 0)
    end
    """,
    {"q,kc,vc,o": "bfloat16", "table,length": "int32"},
    paged_inputs,
    paged,
)


def recurrence_inputs(t):
    shape = t.size((2, 9, 5), (8, 2048, 4096))
    return {"a": t.randn(*shape, dtype=F32).sigmoid(), "x": t.randn(*shape, dtype=F32)}


def recurrence(a, x):
    """A Python loop over time: do not give it to torch.compile at scale=1."""
    h, out = 0, []
    for at, xt in zip(a.unbind(1), x.unbind(1), strict=True):
        out.append(h := at * h + xt)
    return torch.stack(out, 1)


case(
    "linear_recurrence",
    "{[b,d,t]: 0<=b<B and 0<=d<D and 0<=t<T}",
    """
    for b, d
        <float32> h = 0
        for t
            h = a[b,t,d]*h + x[b,t,d]
            y[b,t,d] = h
        end
    end
    """,
    {"a,x,y": "float32"},
    recurrence_inputs,
    recurrence,
)
