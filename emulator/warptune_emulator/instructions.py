"""Every instruction that is emulated, and how it maps to an operation of the core.

A pattern must match the whole opcode, so a modifier that nobody has thought about is an error.
"""

from __future__ import annotations

import re
from collections.abc import Callable
from functools import cache
from typing import NamedTuple

Words = list[str]

_INT, _BITS = r"[su](?:16|32|64)", r"(?:pred|b16|b32|b64)"
_FLOAT, _ANY = r"(?:f32|f64|b?f16(?:x2)?)", r"(?:pred|[bsuf](?:8|16|32|64)|bf16)"
_SHARED = r"\.shared(?:::cta|::cluster)?"
_SPACES = {"global": 1, "shared": 2, "local": 3, "param": 4}
_COMPARISONS = {
    "lt": 1, "eq": 2, "le": 3, "gt": 4, "ne": 5, "ge": 6, "lo": 1, "ls": 3, "hi": 4, "hs": 6,
    "num": 7, "nan": 8, "ltu": 9, "equ": 10, "leu": 11, "gtu": 12, "neu": 13, "geu": 14,
}  # fmt: skip
_ORDERINGS = {"acquire": 1, "release": 2, "acq_rel": 3}
_ORDERED = r"\.(?:relaxed|acquire|release|acq_rel)\.(?:gpu|sys)"
_ATOMIC = rf"(?:\.global)?(?:{_ORDERED}|\.gpu\.(?:relaxed|acquire|release|acq_rel))?(?:\.global)?"
_WORD, _HINT = r"[bsu](?:32|64)", r"(?:\.L2::cache_hint)?"
_ROUNDINGS = {"rzi": 1, "rmi": 2, "rpi": 3}
_SHUFFLES = {"idx": 0, "bfly": 1, "up": 2, "down": 3}
_ALL_LANES = ("-1", "0xffffffff", "4294967295")


class Rule(NamedTuple):
    pattern: str
    operation: str  # may refer to the pattern's groups
    mode: Callable[[Words], int] = lambda words: 0
    arrange: Callable[[Words], Words] = lambda operands: operands


def _one_of(table: dict[str, int]) -> Callable[[Words], int]:
    return lambda words: next(
        (table[w] for w in (x.split("::")[0] for x in words) if w in table), 0
    )


def _float_mode(words: Words) -> int:
    return ("ftz" in words) | ("NaN" in words) << 1


def _address_first(operands: Words) -> Words:
    return [operands[-1], *operands[:-1]]


def _with_predicate(count: int) -> Callable[[Words], Words]:
    """`d|p` is optional, and the member mask comes last. Lanes meet as a whole warp only."""

    def arrange(operands: Words) -> Words:
        if not operands[-1].startswith("%") and operands[-1].lower() not in _ALL_LANES:
            raise ValueError("a mask of only some lanes")
        rest = operands[:-1]
        return rest if len(rest) == count else [*rest[:1], "_", *rest[1:]]

    return arrange


def _access_mode(words: Words) -> int:
    """As `AccessMode` in core/memory.h."""
    own_block_only = "shared" in words or "shared::cta" in words
    return _one_of(_SPACES)(words) | ("nc" in words) << 3 | own_block_only << 4


def _tma_mode(words: Words) -> int:
    """As `TmaMode` in core/tma.h."""
    rank = _one_of({f"{rank}d": rank for rank in range(1, 6)})(words)
    return rank | ("multicast::cluster" in words) << 3 | ("im2col" in words) << 4


def _tma_load(operands: Words) -> Words:
    """The mbarrier is the last address. After it come im2col's offsets, and then the mask."""
    at = max(i for i, word in enumerate(operands) if word.startswith("["))
    to, tensor_map, *coordinates = operands[:at]
    after = operands[at + 1 :]
    return [
        to,
        tensor_map.lstrip("["),
        operands[at],
        after[-1] if after else "0",
        *coordinates,
        *after,
    ]


def _reduction(operands: Words) -> Words:
    result, barrier, *count, predicate = operands
    return [barrier, *(count or ["0"]), result, predicate]


def _without_policy(arrange: Callable[[Words], Words]) -> Callable[[Words], Words]:
    """A cache policy is the last operand, and changes no result."""
    return lambda operands: arrange(operands[:-1])


def arrange_wgmma(operands: Words, columns: int, opcode: str) -> Words:
    """As the core wants them: d, b, the three scales, the two transposes, then a."""
    d, rest = operands[: columns // 2], operands[columns // 2 :]
    if opcode.endswith("s8"):  # integers cannot be negated
        rest += ["1", "1"]
    described = len(rest) == (7 if opcode.endswith("f16") else 5)
    a, rest = (rest[:1], rest[1:]) if described else (rest[:4], rest[4:])
    transposes = ["0", "0", *rest[4:]][-2:]
    return [*d, *rest[:4], *transposes, *a]


_RULES = (
    Rule(rf"(mov|selp)\.{_ANY}", r"\1"),
    Rule(rf"(add|sub|div|rem|abs|neg|min|max|bfe)\.{_INT}", r"\1"),
    Rule(rf"(mul|mad)\.(?:lo|wide)\.{_INT}", r"\1"),
    Rule(rf"mul\.hi\.{_INT}", "mul_hi"),
    Rule(rf"(and|or|xor|not)\.{_BITS}", r"bit_\1"),
    Rule(r"(shl|shr|bfi|prmt|lop3)\.[bsu](?:16|32|64)", r"\1"),
    Rule(r"dp(?:4a|2a\.lo|2a\.hi)\.[su]32\.[su]32", "dot", _one_of({"lo": 1, "hi": 2})),
    Rule(r"shf\.[lr]\.(?:wrap|clamp)\.b32", "shf", lambda w: ("l" in w) | ("clamp" in w) << 1),
    Rule(rf"setp\.(?:{'|'.join(_COMPARISONS)})\.{_ANY}", "setp", _one_of(_COMPARISONS)),
    Rule(r"cvt\.rn\.b?f16x2\.f32", "cvt_pair"),
    Rule(rf"cvt(?:\.rn)?\.{_ANY}\.{_ANY}", "cvt"),
    Rule(rf"cvt\.r[nzmp]i\.{_INT}\.{_FLOAT}", "cvt", _one_of(_ROUNDINGS)),
    Rule(rf"(add|sub|mul|div|neg|abs|min|max)(?:\.rn|\.NaN)?\.{_FLOAT}", r"f\1", _float_mode),
    Rule(rf"fma\.rn\.{_FLOAT}", "fma"),
    Rule(r"(ex2|rcp)\.(?:approx|rn)(?:\.ftz)?\.f32", r"\1", _float_mode),
    Rule(r"tanh\.approx\.f32", "tanh"),
    Rule(
        r"createpolicy\.fractional\.L2::evict_(?:first|last)\.b64",
        "mov",
        arrange=lambda o: [o[0], "0"],
    ),
    Rule(r"cvta\.to\.(?:global|shared|local|param)\.u64", "from_generic", _one_of(_SPACES)),
    Rule(r"cvta\.(?:global|shared|local|param)\.u64", "to_generic", _one_of(_SPACES)),
    Rule(r"mapa(?:\.shared::cluster\.u32|\.u64)", "mapa"),
    Rule(rf"ld{_ORDERED}(?:\.global)?\.{_WORD}", "atomic_ld", _one_of(_ORDERINGS)),
    Rule(
        rf"st{_ORDERED}(?:\.global)?\.{_WORD}",
        "atomic_st",
        _one_of(_ORDERINGS),
        lambda o: ["_", *o],
    ),
    Rule(rf"atom{_ATOMIC}\.(add|cas){_ATOMIC}\.{_WORD}", r"atomic_\1", _one_of(_ORDERINGS)),
    Rule(r"membar\.gl|fence\.(?:sc|acq_rel)\.gpu", "fence"),
    Rule(r"prefetch\.global\.L2", "prefetch"),
    Rule(
        rf"ld(?:\.volatile)?(?:\.global|{_SHARED}|\.local|\.param)?(?:\.nc)?(?:\.L[12]::\w+)*(?:\.v[24])?\.{_ANY}",
        "ld",
        _access_mode,
        _address_first,
    ),
    Rule(
        rf"st(?:\.volatile)?(?:\.global|{_SHARED}|\.local)?(?:\.v[24])?\.{_ANY}",
        "st",
        _access_mode,
    ),
    Rule(r"bra(?:\.uni)?", "bra"),
    Rule(r"ret|exit", "ret"),
    Rule(r"trap", "trap"),
    Rule(r"bar(?:rier)?(?:\.cta)?\.sync(?:\.aligned)?", "barrier", arrange=lambda o: [*o, "0"][:2]),
    Rule(r"bar(?:rier)?(?:\.cta)?\.arrive(?:\.aligned)?", "barrier", lambda words: 1),
    Rule(
        r"bar(?:rier)?(?:\.cta)?\.red\.or(?:\.aligned)?\.pred",
        "barrier",
        lambda words: 2,
        _reduction,
    ),
    Rule(r"bar\.warp\.sync", "syncwarp", arrange=_with_predicate(0)),
    # A relaxed arrival is taken to order everything. Only Triton's kernels have one.
    Rule(
        r"barrier\.cluster\.(arrive|wait)(?:\.release|\.acquire|\.relaxed)?(?:\.aligned)?",
        r"cluster_\1",
    ),
    Rule(r"griddepcontrol\.wait", "grid_wait"),
    Rule(r"shfl\.sync\.(?:idx|bfly|up|down)\.b32", "shfl", _one_of(_SHUFFLES), _with_predicate(5)),
    Rule(r"elect\.sync", "elect", arrange=_with_predicate(2)),
    Rule(
        rf"cp\.async\.c[ag]{_SHARED}\.global{_HINT}(?:\.L2::\d+B)?",
        "copy",
        arrange=lambda o: [*o[:3], o[-1]],
    ),
    Rule(r"cp\.async\.(commit|wait)_group", r"copy_\1"),
    Rule(r"cp\.async\.wait_all", "copy_wait", lambda words: 1, lambda operands: ["0"]),
    Rule(rf"fence\.proxy\.async(?:{_SHARED})?", "proxy_fence"),
    Rule(rf"mbarrier\.(init|inval){_SHARED}\.b64", r"mbarrier_\1"),
    Rule(rf"mbarrier\.arrive{_SHARED}\.b64", "mbarrier_arrive", arrange=lambda o: [*o[1:], "0"]),
    Rule(
        rf"mbarrier\.arrive\.expect_tx(?:\.release\.cta)?{_SHARED}\.b64",
        "mbarrier_arrive",
        arrange=lambda o: o[1:],
    ),
    Rule(rf"mbarrier\.try_wait\.parity{_SHARED}\.b64", "mbarrier_wait"),
    Rule(
        rf"cp\.async\.bulk\.tensor\.[1-5]d{_SHARED}\.global(?:\.tile|\.im2col)?"
        rf"\.mbarrier::complete_tx::bytes(?:\.multicast::cluster)?{_HINT}",
        "tma_load",
        _tma_mode,
        _tma_load,
    ),
    Rule(rf"cp\.async\.bulk{_SHARED}\.global\.mbarrier::complete_tx::bytes{_HINT}", "bulk_load"),
    Rule(
        r"cp\.async\.bulk\.prefetch\.tensor\.[1-5]d\.L2\.global(?:\.tile)?",
        "tma_prefetch",
        _tma_mode,
        lambda operands: ["_", *operands],
    ),
    Rule(
        r"cp\.async\.bulk\.tensor\.[1-5]d\.global\.shared::cta\.bulk_group",
        "tma_store",
        _tma_mode,
        _address_first,
    ),
    Rule(r"cp\.async\.bulk\.(commit|wait)_group(?:\.read)?", r"store_\1"),
    Rule(
        rf"ldmatrix\.sync\.aligned\.m8n8\.x[124](?:\.trans)?{_SHARED}\.b16",
        "ldmatrix",
        lambda words: "trans" in words,
        _address_first,
    ),
    Rule(
        rf"stmatrix\.sync\.aligned\.m8n8\.x[124](?:\.trans)?{_SHARED}\.b16",
        "stmatrix",
        lambda w: "trans" in w,
    ),
    Rule(r"mma\.sync\.aligned\.m16n8k16\.row\.col\.f32\.(b?f16)\.\1\.f32", "mma"),
    Rule(r"mma\.sync\.aligned\.m16n8k8\.row\.col\.f32\.tf32\.tf32\.f32", "mma"),
    Rule(r"mma\.sync\.aligned\.m16n8k32\.row\.col\.satfinite\.s32\.s8\.s8\.s32", "mma"),
    Rule(r"mma\.sync\.aligned\.m16n8k32\.row\.col\.f32\.e4m3\.e4m3\.f32", "mma"),
    Rule(
        r"wgmma\.mma_async\.sync\.aligned\.m64n\d+(?:k16\.f32\.(b?f16)\.\1|k8\.f32\.tf32\.tf32"
        r"|k32\.s32\.s8\.s8|k32\.f32\.e4m3\.e4m3)",
        "wgmma",
        lambda words: int(re.split("[nk]", words[4])[1]),
    ),
    Rule(r"wgmma\.(fence|commit|wait)(?:_group)?\.sync\.aligned", r"wgmma_\1"),
    # Hints, and orderings that hold anyway where clusters run one at a time.
    Rule(
        r"setmaxnreg\.(?:inc|dec)\.sync\.aligned\.u32"
        r"|griddepcontrol\.launch_dependents|prefetch\.tensormap|fence\.mbarrier_init\.release\.cluster",
        "nop",
        arrange=lambda operands: [],
    ),
)


class Meaning(NamedTuple):
    operation: str
    mode: int
    types: tuple[int, int]  # of the result and the source, as in core/program.h
    arrange: Callable[[Words], Words]


@cache
def meaning(opcode: str) -> Meaning:
    words = opcode.split(".")
    for rule in _RULES:
        if match := re.fullmatch(rule.pattern, opcode):
            types = [
                _type(word) for word in words if re.fullmatch(rf"{_ANY}|{_FLOAT}|tf32|e4m3", word)
            ]
            first, second = [*types, *types, 0, 0][:2]
            arrange = _without_policy(rule.arrange) if "L2::cache_hint" in words else rule.arrange
            return Meaning(match.expand(rule.operation), rule.mode(words), (first, second), arrange)
    raise ValueError("an instruction")


def _type(word: str) -> int:
    word = {"pred": "u1", "e4m3": "f8"}.get(word, word)
    letters, bits, paired = re.split(r"(\d+)", word, maxsplit=1)
    kind = {"b": 0, "u": 0, "s": 1, "f": 2, "tf": 2, "bf": 3}[letters]
    return kind | int(bits) << 8 | (2 if paired else 1) << 16
