"""The PTX instructions that the emulator knows, and the C++ function that implements each.

A row is a pattern for the opcode and a function of `emu::ptx`, in `device/`. The function takes
the source operands in order, as raw bits, and returns the destination. `\\1` passes on a modifier
as the name of a C++ type or constant.
"""

import re

_FLOAT = r"(f32|f16|bf16|f16x2|bf16x2)"
_INT = r"([bus](?:8|16|32|64))"
_SCALAR = r"([busf](?:8|16|32|64))"
_ORDER = r"(?:\.(?:volatile|weak|relaxed|acquire|release|acq_rel|cta|gpu|sys))*"
_HINTS = r"(?:\.(?:ca|cg|cs|cv|lu|wb|wt|nc|L[12]::\w+))*"
_SPACE = r"\.(global|shared)(?:::cta)?"
_ACCESS = rf"{_ORDER}{_SPACE}{_ORDER}{_HINTS}"
_ATOMIC = rf"{_ACCESS}\.(add|inc|min|max|and|or|xor|exch|cas)\.{_SCALAR}"
_MBARRIER = r"(?:\.(?:acquire|release|cta))*\.shared(?:::cta)?\.b64"
_MATRICES = r"\.sync\.aligned(?:\.m8n8)?\.x([124])(?:\.(trans))?(?:\.m8n8)?\.shared(?:::cta)?\.b16"

WITH_DESTINATION = {
    rf"mov\.{_SCALAR}": r"mov<\1>",
    rf"(add|sub|mul|fma|min|max)(?:\.rn)?\.{_FLOAT}": r"arithmetic<op_\1, \2>",
    rf"(add|sub|min|max|and|or|xor)\.{_INT}": r"combine<op_\1, \2>",
    rf"(shl|shr)\.{_INT}": r"\1<\2>",
    rf"setp\.(eq|ne|lt|le|gt|ge)\.{_SCALAR}": r"setp<op_\1, \2>",
    rf"selp\.{_SCALAR}": "selp",
    r"prmt\.b32": "prmt",
    r"dp4a\.([su])32\.u32": r"dp4a<\g<1>8>",
    r"lop3\.b32": "lop3",
    r"(ex2|lg2|rcp|tanh)\.approx(?:\.(ftz))?\.f32": r"approximate<op_\1, \2>",
    r"cvt\.(f32)\.(f16|bf16)": r"cvt<\1, \2>",
    r"cvt\.rn\.(f16|bf16|f16x2|bf16x2)\.(f32)": r"cvt<\1, \2>",
    r"cvt\.rn\.(f16x2)\.(e4m3x2)": r"cvt<\1, \2>",
    r"cvt\.rn\.satfinite\.(e4m3x2)\.(f32|f16x2)": r"cvt<\1, \2>",
    rf"ld(?=.*(?:volatile|relaxed|acquire)){_ACCESS}(?:\.v([24]))?\.{_SCALAR}": (
        r"ld_ordered<\1, \3, \2>"
    ),
    rf"ld{_ACCESS}(?:\.v([24]))?\.{_SCALAR}": r"ld<\1, \3, \2>",
    rf"atom{_ATOMIC}": r"atom<\1, op_\2, \3>",
    rf"ldmatrix{_MATRICES}": r"ldmatrix<\1, \2>",
    r"mma\.sync\.aligned\.m16n8k(8|16)\.row\.col\.f32\.(f16|bf16)\.\2\.f32": r"mma_m16n8<\1, \2>",
    r"mma\.sync\.aligned\.m16n8k(32)\.row\.col\.f32\.(e4m3)\.\2\.f32": r"mma_m16n8<\1, \2>",
    r"mma\.sync\.aligned\.m8n8k4\.(row|col)\.(row|col)\.f32\.f16\.f16\.f32": r"mma_m8n8k4<\1, \2>",
    r"elect\.sync": "elect",
    rf"mbarrier\.arrive(?:\.expect_tx)?{_MBARRIER}": "mbarrier_arrive",
    rf"mbarrier\.(try_wait|test_wait)\.parity{_MBARRIER}": r"mbarrier_\1",
}

WITHOUT_DESTINATION = {
    rf"st{_ACCESS}(?:\.v([24]))?\.{_SCALAR}": r"st<\1, \3, \2>",
    r"red\.global\.add\.v4\.f32": "red_four",
    rf"red{_ATOMIC}": r"atom<\1, op_\2, \3>",
    r"cp\.async\.c[ag]\.shared(?:::cta)?\.global(?:\.L2::\w+)?": "cp_async",
    r"cp\.async\.(commit_group|wait_group|wait_all)": r"cp_async_\1",
    rf"cp\.async\.mbarrier\.arrive{_MBARRIER}": "track_copies",
    r"bar(?:\.cta)?\.(sync|arrive)": r"bar_\1",
    rf"stmatrix{_MATRICES}": r"stmatrix<\1, \2>",
    rf"mbarrier\.init{_MBARRIER}": "mbarrier_init",
    r"cp\.async\.bulk\.tensor\.4d\.shared::cluster\.global\.mbarrier::complete_tx::bytes": (
        "cp_async_bulk_tensor"
    ),
    r"cp\.async\.bulk\.shared::cluster\.global\.mbarrier::complete_tx::bytes": "cp_async_bulk",
    r"wgmma\.(fence|commit_group|wait_group)\.sync\.aligned": r"wgmma_\1",
    r"setmaxnreg\.(?:inc|dec)\.sync\.aligned\.u32": "setmaxnreg",
    # Memory here is sequentially consistent, and launches do not overlap.
    r"membar\.(?:cta|gl|sys)|fence\..*|griddepcontrol\..*": "no_effect",
    r"(?:cp\.async\.bulk\.)?prefetch\..*": "no_effect",
}

# These write their destination later, so they take its address as their first argument.
WITH_LATE_DESTINATION = {
    r"wgmma\.mma_async\.sync\.aligned\.m64n(\d+)k(16|32)\.f32\.(f16|bf16|e4m3)\.\3": (
        r"wgmma<\1, \2, \3>"
    ),
}


def function_for(opcode, table):
    """The qualified name of the function, or None. An absent modifier takes its default."""
    for pattern, function in table.items():
        if match := re.fullmatch(pattern, opcode):
            name = match.expand(function).replace(", >", ">")
            return re.sub(r"\b(?=[a-z])", "emu::ptx::", name)
    return None
