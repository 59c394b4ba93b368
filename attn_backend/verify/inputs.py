"""Build a case's tensors."""

from __future__ import annotations

import random
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import torch

from attn_backend.ops import attention, new_cache, write_cache
from attn_backend.spec import FP8S
from attn_backend.verify.case import Case

_SPARE_ROWS = 40  # More than any decode kernel takes.
_PEAK_LOGIT = 12.0
_RAMP_LOGIT = 40.0
_OPERAND_FACTORS = {"large": 10.0, "huge": 1e4}  # on both q and k


@dataclass(frozen=True)
class Inputs:
    case: Case
    tensors: dict[str, Any]
    """q, k, v and the keywords that `attention` and the reference share."""
    out: torch.Tensor
    rows: list[int]
    """The rows of q that each request owns, used or not."""

    def attend(self, kernel: str | None) -> tuple[torch.Tensor, torch.Tensor | None]:
        """Run `attention` into the poisoned output, and return a copy with the LSE."""
        case = self.case
        result = attention(
            **self.tensors,
            max_seqlen_q=max(self.rows, default=0) if case.bounded else None,
            max_seqlen_k=max((k for _, k in case.lengths), default=0) if case.bounded else None,
            num_splits=case.num_splits,
            batch_invariant=case.batch_invariant,
            share_prefixes=bool(case.shared),
            kernel=kernel,
            out=self.out.fill_(case.poison),
            return_lse=case.lse,
        )
        return self.out.clone(), result[1] if case.lse else None

    def to(self, device: torch.device | str) -> Inputs:
        """A copy on `device`. Views that leave gaps become dense."""
        tensors = {
            name: value.to(device) if isinstance(value, torch.Tensor) else value
            for name, value in self.tensors.items()
        }
        if self.case.latent:
            tensors["v"] = tensors["k"][..., : tensors["v"].shape[-1]]
        elif self.case.kv_format is not None and self.case.strides == "dense":
            pages = torch.cat([tensors[name].transpose(1, 2) for name in "kv"], -1).contiguous()
            widths = [tensors[name].shape[-1] for name in "kv"]
            tensors["k"], tensors["v"] = pages.transpose(1, 2).split(widths, -1)
        return Inputs(self.case, tensors, self.out.to(device), self.rows)


def build(case: Case, device: torch.device | str) -> Inputs:
    """The same case on the same kind of device always gives the same tensors."""
    return _Builder(case, torch.device(device)).inputs()


class _Builder:
    """Indices are worked out on the host and the data is drawn on the device."""

    def __init__(self, case: Case, device: torch.device) -> None:
        self.case = case
        self.device = device
        self.random = random.Random(case.seed)
        self.generator = torch.Generator(device).manual_seed(case.seed)
        self.queries = [queries for queries, _ in case.lengths]
        self.keys = [keys for _, keys in case.lengths]
        self.value_size = case.value_size or case.head_size
        self.keywords: dict[str, Any] = {}

    def inputs(self) -> Inputs:
        case = self.case
        q, rows = self._queries()
        k, v = self._listed_keys() if case.layout == "indexed" else self._keys_and_values()
        self._factors()
        out = self._poisoned(*q.shape[:-1], self.value_size)
        out_dtype = case.out_dtype or (torch.bfloat16 if case.q_dtype in FP8S else case.q_dtype)
        kv_dtype = case.kv_dtype or case.q_dtype
        if case.kv_format is not None:
            k, v = self._compact(k, v, case.kv_format)
        elif case.strides == "side_by_side":
            k, v = torch.cat([k, v], -1).to(kv_dtype).split([case.head_size, self.value_size], -1)
        else:
            k, v = self._strided(k, kv_dtype), self._strided(v, kv_dtype)
        if case.latent and case.kv_format is None:
            v = k[..., : self.value_size]
        tensors = {"q": self._strided(q, case.q_dtype), "k": k, "v": v, **self.keywords}
        return Inputs(case, tensors, self._strided(out, out_dtype), rows)

    def _queries(self) -> tuple[torch.Tensor, list[int]]:
        case = self.case
        most = max(self.queries, default=0)
        rows = [
            count + (case.ragged if count == most else self._slack(1)) for count in self.queries
        ]
        spare = 0 if case.bounded else _SPARE_ROWS
        row_shape = (case.kv_heads * case.group_size, case.head_size)
        request, row = _enumerate(self.queries)
        live = self._enlarged(self._normal(len(row), *row_shape), case.q_dtype)
        if case.logits == "sharp":
            live *= 6
        elif case.logits not in ("normal", *_OPERAND_FACTORS):
            live += 1  # A part that all queries share, along which `_lift` moves the keys.

        if case.layout == "indexed":
            return live, self.queries
        if case.layout == "padded":
            rows = [max(rows, default=0) + spare] * len(rows)
            q = self._poisoned(len(rows), max(rows, default=0), *row_shape)
            q[request, row] = live
        else:
            q = self._poisoned(sum(rows) + spare, *row_shape)
            q[self._edges("cu_seqlens_q", rows)[request] + row] = live
        if rows != self.queries:
            self._lengths("seqused_q", self.queries)
        return q, rows

    def _keys_and_values(self) -> tuple[torch.Tensor, torch.Tensor]:
        case = self.case
        pads = [self._slack(70) for _ in self.keys]
        ends = [pad + keys for pad, keys in zip(pads, self.keys, strict=True)]
        stored = [end + self._slack(20) for end in ends]
        reach = case.window[0]
        seen = [
            0 if not queries else keys if reach < 0 else min(keys, queries + reach)
            for queries, keys in case.lengths
        ]
        request, step = _enumerate(seen)
        position = (_longs(ends) - _longs(seen))[request] + step

        index: tuple[torch.Tensor, ...]
        if case.layout == "paged":
            pages, page = self._pages(request, position // case.page_size, stored)
            shape, index = [pages, case.page_size], (page, position % case.page_size)
        elif case.layout == "packed":
            edges = self._edges("cu_seqlens_k", stored)
            shape, index = [sum(stored)], (edges[request] + position,)
        else:
            stored = [max(stored, default=0)] * len(stored)
            shape, index = [len(stored), max(stored, default=0)], (request, position)
        if case.layout == "paged" or stored != ends:
            self._lengths("seqused_k", ends)
        if case.ragged:
            self._lengths("leftpad_k", pads)

        lift = self._lift(step, _longs(seen)[request]).to(self.device) / case.head_size**0.5
        k = self._poisoned(*shape, case.kv_heads, case.head_size)
        v = self._poisoned(*shape, case.kv_heads, self.value_size)
        keys = self._normal(len(step), case.kv_heads, case.head_size)
        k[index] = self._enlarged(keys, case.kv_dtype or case.q_dtype) + lift[:, None, None]
        v[index] = self._normal(len(step), case.kv_heads, self.value_size)
        return k, v

    def _listed_keys(self) -> tuple[torch.Tensor, torch.Tensor]:
        """Queries draw from the odd slots, some twice. The even ones are poison."""
        case, width = self.case, max(self.keys, default=0)
        pages = width // case.page_size + 2
        slots = pages * case.page_size
        lists = []
        for count in self.keys:
            listed = self.random.choices(range(1, slots, 2), k=count)
            if case.ragged:
                listed += self.random.choices((-1, -1, -7, slots, 2**31 - 1), k=width - count)
                self.random.shuffle(listed)
            lists.append(listed + [0] * (width - len(listed)))
        self.keywords["indices"] = (
            _longs(lists).view(len(lists), width).to(self.device, torch.int32)
        )
        if not case.ragged:
            self._lengths("seqused_k", self.keys)
        k, v = (self._normal(slots, case.kv_heads, n) for n in (case.head_size, self.value_size))
        k = self._enlarged(k, case.kv_dtype or case.q_dtype)
        k[::2] = v[::2] = case.poison
        return k.unflatten(0, (pages, -1)), v.unflatten(0, (pages, -1))

    def _pages(
        self, request: torch.Tensor, column: torch.Tensor, stored: list[int]
    ) -> tuple[int, torch.Tensor]:
        """The cache's size and each key's page. Unneeded entries name page 0, which is poison."""
        width = max(stored, default=0) // self.case.page_size + 1
        entries, entry_of_key = (request * width + column).unique(return_inverse=True)
        pages = _longs(self.random.sample(range(1, len(entries) + 3), len(entries)))
        table = torch.zeros(len(stored) * width, dtype=torch.int32)
        table[entries] = pages.int()
        rows = table.view(len(stored), width)
        # A page with keys that its request does not see holds poison there.
        whole = torch.bincount(request * width + column, minlength=len(table)).view_as(rows)
        for taker, other, count in self.case.shared:
            taken = (whole[[taker, other], :count] == self.case.page_size).all(0)
            rows[taker, :count] = rows[other, :count].where(taken, rows[taker, :count])
        self.keywords["block_table"] = rows.to(self.device)
        return len(entries) + 3, pages[entry_of_key]

    def _enlarged(self, normal: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
        """Rows of q or k for large or huge logits, within what `dtype` holds."""
        largest = torch.finfo(dtype).max
        factor = min(_OPERAND_FACTORS.get(self.case.logits, 1.0), largest / 4)
        return (normal * factor).clamp(-largest, largest)

    def _lift(self, key: torch.Tensor, keys: torch.Tensor) -> torch.Tensor:
        """What each key's logit gains at the default scale."""
        match self.case.logits:
            case "early_peak":
                return _PEAK_LOGIT * (key == 0)
            case "late_peak":
                return _PEAK_LOGIT * (key == keys * 9 // 10)
            case "rising":
                return _RAMP_LOGIT * key / keys
            case "falling":
                return -_RAMP_LOGIT * key / keys
        return torch.zeros(len(key))

    def _factors(self) -> None:
        case, keywords = self.case, self.keywords
        requests, q_heads = len(case.lengths), case.kv_heads * case.group_size
        keywords.update(causal=case.causal, window_size=case.window, softcap=case.softcap)
        keywords["softmax_scale"] = case.scale
        if case.scale == "request":
            keywords["softmax_scale"] = self._around_one(requests) * case.head_size**-0.5
        if case.sinks is not None:
            keywords["sinks"] = (2 + 3 * self._normal(q_heads)).to(case.sinks)
        if case.alibi is not None:
            shape = [q_heads] if case.alibi == "head" else [requests, q_heads]
            keywords["alibi_slopes"] = self._around_one(*shape) / 20
        if case.descales is not None:
            each = [requests, case.kv_heads]
            shape = {"single": [1], "head": each[1:], "request": each}.get(case.descales, [])
            for name in ("q_descale", "k_descale", "v_descale"):
                descale = self._around_one(*shape)
                keywords[name] = descale.expand(each) if case.descales == "expanded" else descale

    def _compact(
        self, k: torch.Tensor, v: torch.Tensor, kv_format: str
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Rows differ in size, so that a wrong scale shows. Poisoned ones get NaN's bits."""
        self.keywords["kv_format"] = kv_format
        pages, page_size, heads, head_size = k.shape
        shape = {"pages": pages, "page_size": page_size, "kv_heads": heads, "head_size": head_size}
        caches = new_cache(kv_format, **shape, value_size=self.value_size, device=self.device)
        tokens = [(x * self._around_one(*x.shape[:-1], 1)).flatten(0, 1) for x in (k, v)]
        if self.case.latent:
            tokens[0] *= self._around_one(head_size // 64).repeat_interleave(64) ** 2
            tokens[1] = tokens[0][..., : self.value_size]
        slots = torch.arange(pages * page_size, device=self.device)
        write_cache(tokens[0], tokens[1], *caches, slots, kv_format=kv_format, kernel="torch")
        for cache in caches:
            cache[~k.isfinite().all(-1)] = 0xFF
        if self.case.strides == "dense":
            return caches
        if self.case.strides == "side_by_side":
            k, v = torch.cat(caches, -1).contiguous().split([x.shape[-1] for x in caches], -1)
            return k, v
        return self._strided(caches[0], torch.uint8), self._strided(caches[1], torch.uint8)

    def _strided(self, tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
        if self.case.strides == "head_major":
            return tensor.transpose(-2, -3).contiguous().to(dtype).transpose(-2, -3)
        if self.case.strides == "side_by_side":  # As a slice of a fused projection.
            wider = torch.cat([self._poisoned(*tensor.shape), tensor], -2).to(dtype)
            return wider[..., tensor.shape[-2] :, :]
        return tensor.to(dtype)

    def _edges(self, name: str, counts: list[int]) -> torch.Tensor:
        edges = [0, *accumulate(counts)]
        self._lengths(name, edges)
        return _longs(edges)

    def _lengths(self, name: str, values: list[int]) -> None:
        self.keywords[name] = torch.tensor(values, dtype=torch.int32, device=self.device)

    def _slack(self, most: int) -> int:
        return self.random.randint(0, most) if self.case.ragged else 0

    def _poisoned(self, *shape: int) -> torch.Tensor:
        return torch.full(shape, self.case.poison, dtype=torch.float32, device=self.device)

    def _normal(self, *shape: int) -> torch.Tensor:
        return torch.randn(shape, generator=self.generator, device=self.device)

    def _around_one(self, *shape: int) -> torch.Tensor:
        return 0.5 + torch.rand(shape, generator=self.generator, device=self.device)


def _longs(values: list[int] | list[list[int]]) -> torch.Tensor:
    return torch.tensor(values, dtype=torch.int64)


def _enumerate(counts: list[int]) -> tuple[torch.Tensor, torch.Tensor]:
    """For `counts[i]` items of each request `i`: the request, and the item's number in it."""
    sizes = _longs(counts)
    request = torch.arange(len(counts)).repeat_interleave(sizes)
    return request, torch.arange(len(request)) - (sizes.cumsum(0) - sizes)[request]
