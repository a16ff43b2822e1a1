"""Products of 8-bit factors from their formulas, beside torch's calls of cuBLAS."""

import kernelgen as kg
from benchmarks.measure import check, race

SIDE = 8192
DOMAIN = "{[i,j,k]: 0<=i<m and 0<=j<n and 0<=k<l}"
IN_BLOCKS = "{[i,j,s,k]: 0<=i<m and 0<=j<128*n and 0<=s<l and 0<=k<128}"
SCALED = {
    "one scale": (DOMAIN, "sum(k, a[i,k]*b[j,k])*sa[0,0]*sb[0,0]", (1, 1), (1, 1)),
    "scales for rows": (DOMAIN, "sum(k, a[i,k]*b[j,k])*sa[0,i]*sb[j,0]", (1, SIDE), (SIDE, 1)),
    "scales for blocks": (
        IN_BLOCKS,
        "sum(s, sa[s,i]*sb[j//128,s]*sum(k, a[i,128*s+k]*b[j,128*s+k]))",
        (SIDE // 128, SIDE),
        (SIDE // 128, SIDE // 128),
    ),
}
"""With the shapes of the two arrays of scales."""


def _compiled(domain, value, result_dtype, args, device):
    dtypes = {name: str(array.dtype).removeprefix("torch.") for name, array in args.items()}
    knl = kg.add_dtypes(kg.make_kernel(domain, f"c[i,j] = {value}"), dtypes | {"c": result_dtype})
    function = kg.compile(kg.autoschedule(knl, device, args), device)
    return lambda: function(**args)


def _floats(torch, device, domain, value, *shapes):
    a, b = torch.randn(2, SIDE, SIDE, device="cuda").to(torch.float8_e4m3fn)
    sa, sb = (torch.rand(shape, device="cuda") for shape in shapes)
    return (
        _compiled(domain, value, "bfloat16", {"a": a, "b": b, "sa": sa, "sb": sb}, device),
        lambda: torch._scaled_mm(a, b.T, sa.T, sb.T, out_dtype=torch.bfloat16),
        1e-2,
    )


def _integers(torch, device):
    a, b = torch.randint(-128, 128, (2, SIDE, SIDE), dtype=torch.int8, device="cuda")
    ours = _compiled(DOMAIN, "sum(k, int32(a[i,k])*b[j,k])", "int32", {"a": a, "b": b}, device)
    return ours, lambda: torch._int_mm(a, b.T), 0


def note(torch, device):
    """Gets both ready, and returns the function that times them."""
    pairs = {
        f"float8_e4m3fn with {name}": _floats(torch, device, *case) for name, case in SCALED.items()
    }
    pairs["int8"] = _integers(torch, device)
    for name, (ours, peer, tolerance) in pairs.items():
        check(name, ours(), peer(), tolerance)

    def measure():
        timings = {name: race(ours, peer, device) for name, (ours, peer, _) in pairs.items()}
        parts = (
            f"{name} {each.speedup:.2f}, at {2 * SIDE**3 / each.time.median / 1e12:,.0f} TFLOP/s"
            for name, each in timings.items()
        )
        peers = "`torch._scaled_mm` and `torch._int_mm`"
        return f"Products of side {SIDE} under `autoschedule`, beside {peers}: {'; '.join(parts)}."

    return measure
