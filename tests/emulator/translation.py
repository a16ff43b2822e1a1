"""CUDA as C++: each `asm` statement becomes a call of its model. Lines keep their numbers."""

import re

_STRING = r'"(?:[^"\\]|\\.)*"'
_ASM = re.compile(rf'\basm\b(?: volatile)?\(((?:\s*{_STRING})+)((?:{_STRING}|[^";])*)\);')
_STATIC_SHARED = re.compile(r"__shared__ (?:__align__\((\d+)\) )?([\w ]+) (\w+)((?:\[\d+\])*);")
_DYNAMIC_SHARED = re.compile(r"extern __shared__ .* kg_shared\[\];")

_MODELS = {
    r"": "pin_register(&(%0))",
    r"bar\.sync (\d+), (%\d+);": r"bar_sync(\1, \2)",
    r"fence\.proxy\.async(?:\.shared::cta)?;": "fence_proxy_async()",
    r"cvt\.f32\.f16 %0, %1;": "%0 = cvt_from_f16(%1)",
    r"cvt\.rn\.(b?f16)\.f32 %0, %1;": r"%0 = cvt_to_\1(%1)",
    r"cvt\.rn\.(b?f16)x2\.f32 %0, %1, %2;": r"%0 = 65536u*cvt_to_\1(%1) + cvt_to_\1(%2)",
    r"fma\.rn\.(b?f16)x2 %0, %0, %1, %2;": r"%0 = fma_pair(\1, %0, %1, %2)",
    r"prmt\.b32 %0, %1, %2, %3;": "%0 = prmt(%1, %2, %3)",
    r"lop3\.b32 %0, %0, %1, %2, 0xea;": "%0 = (%0 & %1) | %2",
    r"ex2\.approx\.ftz\.f32 %0, %1;": "%0 = ex2_ftz(%1)",
    r"max\.NaN\.f32 %0, %1, %2;": "%0 = max_nan(%1, %2)",
    r"setmaxnreg\.(?:inc|dec)\.sync\.aligned\.u32 %0;": "setmaxnreg(%0)",
    r"cp\.async\.ca\.shared\.global \[%0\], \[%1\], (4|8|16);": r"cp_async(%0, %1, \1)",
    r"cp\.async\.cg\.shared\.global \[%0\], \[%1\], 16;": "cp_async(%0, %1, 16)",
    r"cp\.async\.commit_group;": "cp_async_commit_group()",
    r"cp\.async\.wait_group %0;": "cp_async_wait_group(%0)",
    r"ldmatrix\.sync\.aligned\.m8n8\.x[124]\.shared\.b16 ({.*}), \[(%\d+)\];": (
        r"ldmatrix(0, REGISTERS\1, \2)"
    ),
    r"ldmatrix\.sync\.aligned\.m8n8\.x[124]\.trans\.shared\.b16 ({.*}), \[(%\d+)\];": (
        r"ldmatrix(1, REGISTERS\1, \2)"
    ),
    r"mma\.sync\.aligned\.m(8|16)n8k(4|8|16|32)\.row\.col\.(f32|f64|s32)\.(\w+)\.\4\.\3 "
    r"({.*?}), ({.*?}), ({.*?}), \5;": r"mma(\1, \2, \4, REGISTERS\5, WORDS\6, WORDS\7)",
    r"wgmma\.mma_async\.sync\.aligned\.m64n(\d+)k16\.f32\.(b?f16)\.\2 "
    r"({.*?}), (%\d+), (%\d+), 1, 1, 1, ([01]), ([01]);": (
        r"wgmma(\1, \2, REGISTERS\3, {}, \4, \5, \6, \7, 1)"
    ),
    r"wgmma\.mma_async\.sync\.aligned\.m64n(\d+)k16\.f32\.(b?f16)\.\2 "
    r"({.*?}), ({.*?}), (%\d+), 1, 1, 1, ([01]);": (
        r"wgmma(\1, \2, REGISTERS\3, REGISTERS\4, 0, \5, 0, \6, 1)"
    ),
    r"{ \.reg \.pred adds; setp\.ne\.b32 adds, (%\d+), 0; "
    r"wgmma\.mma_async\.sync\.aligned\.m64n(\d+)k16\.f32\.(b?f16)\.\3 "
    r"({.*?}), (%\d+), (%\d+), adds, 1, 1, ([01]), ([01]); }": (
        r"wgmma(\2, \3, REGISTERS\4, {}, \5, \6, \7, \8, \1)"
    ),
    r"(?:{ \.reg \.pred adds; setp\.ne\.b32 adds, (%\d+), 0; )?"
    r"wgmma\.mma_async\.sync\.aligned\.m64n(\d+)k32\.(?:f32|s32)\.(e4m3|e5m2|s8)\.\3 "
    r"({.*?}), (%\d+), (%\d+), (?:adds|(1))(?:, 1, 1)?;(?: })?": (
        r"wgmma(\2, \3, REGISTERS\4, {}, \5, \6, 0, 0, \1\7)"
    ),
    r"wgmma\.(fence|commit_group)\.sync\.aligned;": r"wgmma_\1()",
    r"wgmma\.wait_group\.sync\.aligned %0;": "wgmma_wait_group(%0)",
    r"mbarrier\.init\.shared::cta\.b64 \[%0\], %1;": "mbarrier_init(%0, %1)",
    r"mbarrier\.arrive\.shared::cta\.b64 _, \[%0\];": "mbarrier_arrive(%0, 0)",
    r"mbarrier\.arrive\.expect_tx\.shared::cta\.b64 _, \[%0\], %1;": "mbarrier_arrive(%0, %1)",
    r"{ \.reg \.pred (\w+); (\w+): mbarrier\.try_wait\.parity\.shared::cta\.b64 \1, \[%0\], %1; "
    r"@!\1 bra \2; }": "mbarrier_wait(%0, %1)",
    r"cp\.async\.bulk\.tensor\.([1-5])d\.shared::cluster\.global\.mbarrier::complete_tx::bytes "
    r"\[%0\], \[%1, ({.*})\], \[%2\];": r"cp_async_bulk_tensor(%0, %1, \1, INTS\2, %2)",
}
"""The PTX that has a model, and the call for it. A word in capitals says how a list is passed."""


def translate(source):
    source = _STATIC_SHARED.sub(_declare_shared, _DYNAMIC_SHARED.sub("", source))
    return _ASM.sub(_call_model, source)


def _declare_shared(declaration):
    alignment, element, name, extents = declaration.groups()
    sizes = f"sizeof({element}{extents}), sizeof({element}), {alignment or f'alignof({element})'}"
    return f'auto &{name} = *({element} (*){extents})emulator::shared_array("{name}", {sizes});'


def _call_model(statement):
    ptx = "".join(part[1:-1] for part in re.findall(_STRING, statement[1]))
    for pattern, template in _MODELS.items():
        if match := re.fullmatch(pattern, ptx):
            call = match.expand(template)
            break
    else:
        raise NotImplementedError(f"the emulator has no model of `{ptx}`")
    call = re.sub(r"\b(?=[a-z])", "emulator::", call)
    call = re.sub(r"(REGISTERS|WORDS|INTS){(.*?)}", _pass_list, call)
    operands = list(_operands(statement[2]))
    call = re.sub(r"%(\d+)", lambda number: operands[int(number[1])], call)
    return f"{call};" + "\n" * statement[0].count("\n")


def _pass_list(match):
    way, items = match[1], match[2].split(", ")
    if way == "REGISTERS":
        return f"{{{len(items)}, {{{', '.join(f'&{item}' for item in items)}}}}}"
    if way == "WORDS":
        words = ", ".join(f"emulator::word({item})" for item in items)
        return f"emulator::List<emulator::Word>{{{words}}}.items"
    return f"emulator::List<int>{{{', '.join(items)}}}.items"


def _operands(text):
    """The bracketed expression after each constraint, as in `"r"(shared(tile))`."""
    for constraint in re.finditer(r'"[=+]?\w"(?=\()', text):
        depth = 0
        for end in range(constraint.end(), len(text)):
            depth += {"(": 1, ")": -1}.get(text[end], 0)
            if depth == 0:
                yield text[constraint.end() : end + 1]
                break
