"""The families under test, each on the device that it is meant for."""

from dataclasses import dataclass, replace

import pytest
import torch

from attn_backend.kernels.cuda.family import CudaFamily
from attn_backend.kernels.selection import FAMILIES, families_on
from attn_backend.spec import Problem
from attn_backend.verify.inputs import build
from attn_backend.verify.verdict import faults
from tests.cards import CARDS
from tests.emulator import needs_emulator

CUDA_FAMILIES = [name for name, family in FAMILIES.items() if isinstance(family, CudaFamily)]


@dataclass(frozen=True)
class Target:
    family: str
    device: torch.device
    interpreted_as: str | None = None
    """The card whose tiles Triton's interpreter takes."""
    step_keys: int | None = None
    """Replaces those tiles' keys."""
    emulated_as: str | None = None
    """The card that the emulator stands in for."""
    on_request: bool = False

    def __str__(self):
        if self.emulated_as:
            return f"emulated_{self.family}_{self.emulated_as}"
        return f"interpreted_{self.interpreted_as}" if self.interpreted_as else self.family

    @property
    def on_gpu(self):
        return self.device.type == "cuda"

    @property
    def marks(self):
        marks = [pytest.mark.exhaustive] if self.on_request else []
        if self.emulated_as:
            marks.append(needs_emulator)
        if self.on_gpu:
            marks.append(pytest.mark.gpu(family=self.family))
        return marks

    @property
    def half(self):
        """bfloat16, or float16 for a family that refuses it."""
        if self.family not in CUDA_FAMILIES:
            return torch.bfloat16
        shape = {"q_heads": 1, "kv_heads": 1, "head_size": 64, "value_size": 64}
        dtypes = dict.fromkeys(("q_dtype", "kv_dtype", "out_dtype"), torch.bfloat16)
        card = CARDS[cards_of(self.family)[0]]
        refusal = FAMILIES[self.family].refusal(card, Problem(**shape, **dtypes))
        return torch.float16 if refusal else torch.bfloat16

    def dtype(self, wanted):
        """The nearest that the family takes for queries and caches."""
        return self.half if wanted == torch.bfloat16 else wanted

    def build(self, case):
        dtypes = {"q_dtype": self.dtype(case.q_dtype), "kv_dtype": self.dtype(case.kv_dtype)}
        return build(replace(case, **dtypes), self.device)

    def ints(self, values):
        return torch.tensor(values, dtype=torch.int32, device=self.device)

    def floats(self, values):
        return torch.tensor(values, dtype=torch.float32, device=self.device)

    def check(self, case):
        """Hold `case` to the reference, and a second call to the first one's bits."""
        __tracebackhide__ = True
        inputs = self.build(case)
        case = inputs.case
        out, lse = inputs.attend(self.family)
        assert_right(inputs, out, lse, self.family)
        if self.interpreted_as:
            return  # Its blocks run in turn, so nothing can race.
        again, lse_again = inputs.attend(self.family)
        assert_same_bits(again, out, f"a repeated call of {_brief(case)}")
        if case.lse:
            first, second = (x.mT.flatten(0, -2)[: sum(inputs.rows)] for x in (lse, lse_again))
            assert_same_bits(second, first, f"the LSE of a repeated call of {_brief(case)}")

    def record(self, step):
        """`step` as a CUDA graph's replay. The CPU has no graphs, and calls it again."""
        if not self.on_gpu:
            return step
        step()
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            step()
        return graph.replay


def cards_of(family):
    """The cards on which it is the first choice."""
    return [name for name, card in CARDS.items() if families_on(card)[0] == family]


def emulated(family, card, **options):
    return Target(family, torch.device("cpu"), emulated_as=card, **options)


TORCH = Target("torch", torch.device("cpu"))
TUNED = [Target(family, torch.device("cuda", 0)) for family in CUDA_FAMILIES]
TRITON = Target("triton", torch.device("cuda", 0))
EMULATED = [
    emulated(family, card, on_request=True) for family in CUDA_FAMILIES for card in cards_of(family)
]
TARGETS = [TORCH, *TUNED, TRITON, *EMULATED]


def interpreted(card, **options):
    return Target("triton", torch.device("cpu"), card, **options)


def on(targets):
    params = [pytest.param(target, marks=target.marks, id=str(target)) for target in targets]
    return pytest.mark.parametrize("target", params)


on_every_family = on([*TARGETS, interpreted("sm_90", on_request=True)])
on_tuned_families = on(TUNED)


def assert_right(inputs, out, lse, kernel=None):
    __tracebackhide__ = True
    if found := faults(inputs, out, lse, kernel):
        pytest.fail("\n".join([*found, _brief(inputs.case)]), pytrace=False)


def assert_same_bits(actual, expected, what):
    __tracebackhide__ = True
    integer = {1: torch.int8, 2: torch.int16, 4: torch.int32}[expected.itemsize]
    places = (actual.view(integer) != expected.view(integer)).nonzero()
    if len(places):
        first = tuple(places[0].tolist())
        pytest.fail(
            f"{len(places)} of {expected.numel()} values differ, from index {list(first)} "
            f"({actual[first].item()} for {expected[first].item()}) to {places[-1].tolist()}: "
            f"{what}",
            pytrace=False,
        )


def _brief(case):
    """The fields that differ from their defaults."""
    defaults = vars(type(case)(lengths=()))
    fields = {name: repr(value) for name, value in vars(case).items()}
    if len(case.lengths) > 12:
        fields["lengths"] = f"<{len(case.lengths)} requests>"
    changed = (f"{name}={text}" for name, text in fields.items() if text != repr(defaults[name]))
    return f"Case({', '.join(changed)})"
