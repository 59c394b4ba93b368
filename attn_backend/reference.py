"""Attention in float64, written to be plainly right. It shares no code with what it checks."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch

_BLOCK_ELEMENTS = 1 << 25
"""Logits held at once. Rows go in blocks, each against all keys that the block can see."""

Average = Callable[[torch.Tensor, torch.Tensor, torch.Tensor], tuple[torch.Tensor, torch.Tensor]]
"""The last step: from logits, values and sizes to the output and the LSE.

Logits are [KV heads, group, rows, keys and then the sink], and values [KV heads, keys, columns]. A
row's size is `scale |q| max |k|`, which bounds its logits before any softcap or bias.
"""


def softmax(logits: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The weights and the LSE. A row with neither keys nor a sink has no weights."""
    lse = logits.logsumexp(-1, keepdim=True)
    return logits.softmax(-1).masked_fill(lse.isneginf(), 0), lse


def weighted_sum(weights: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
    """The last weight is the sink's, which has no value."""
    return (weights[..., :-1].flatten(1, 2) @ values).unflatten(1, weights.shape[1:3])


@torch.no_grad()
def attention(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    *,
    cu_seqlens_q: torch.Tensor | None = None,
    cu_seqlens_k: torch.Tensor | None = None,
    block_table: torch.Tensor | None = None,
    seqused_q: torch.Tensor | None = None,
    seqused_k: torch.Tensor | None = None,
    leftpad_k: torch.Tensor | None = None,
    indices: torch.Tensor | None = None,
    softmax_scale: float | torch.Tensor | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    sinks: torch.Tensor | None = None,
    softcap: float = 0.0,
    alibi_slopes: torch.Tensor | None = None,
    q_descale: torch.Tensor | None = None,
    k_descale: torch.Tensor | None = None,
    v_descale: torch.Tensor | None = None,
    kv_format: str | None = None,
    precision: torch.dtype = torch.float64,
    average: Average | None = None,
) -> tuple[torch.Tensor, torch.Tensor]:
    """The output and LSE that `attn_backend.attention` approximates, on the inputs' device.

    Every tensor along the way has dtype `precision`, so a 16-bit one gives plain PyTorch
    attention: the measure for a kernel's error. `average` replaces the last step, for other such
    measures. Rows of no request get 0 and -inf.
    """
    if kv_format is not None:
        k, v = decode(k, v, kv_format)
    if indices is not None:
        k, v, cu_seqlens_k = _pack_listed(k, v, indices, seqused_k)
        cu_seqlens_q, seqused_k = torch.arange(len(q) + 1), None
    q_heads, kv_heads, device = q.shape[-2], k.shape[-2], q.device
    group = q_heads // kv_heads
    requests = len(q) if cu_seqlens_q is None else len(cu_seqlens_q) - 1
    left, right = window_size[0], 0 if causal else window_size[1]

    def table(factor: float | torch.Tensor | None, heads: int) -> torch.Tensor:
        """A factor as [requests, kv_heads, group or 1, 1, 1]."""
        values = torch.as_tensor(1 if factor is None else factor, dtype=torch.float64).to(device)
        return values.expand(requests, heads).reshape(requests, kv_heads, heads // kv_heads, 1, 1)

    scale = q.shape[-1] ** -0.5 if softmax_scale is None else softmax_scale
    scales = table(scale[:, None] if isinstance(scale, torch.Tensor) else scale, kv_heads)
    scales = (scales * table(q_descale, kv_heads) * table(k_descale, kv_heads)).to(precision)
    gains, slopes = table(v_descale, kv_heads).to(precision), table(alibi_slopes, q_heads)
    sink = torch.full((q_heads,), -torch.inf, device=device) if sinks is None else sinks
    sink = sink.to(precision)

    out = torch.zeros((*q.shape[:-1], v.shape[-1]), dtype=precision, device=device)
    lse = torch.full(q.shape[:-1], -torch.inf, dtype=precision, device=device)
    q_edges, k_edges, used_q, used_k, pads = (
        None if lengths is None else lengths.tolist()
        for lengths in (cu_seqlens_q, cu_seqlens_k, seqused_q, seqused_k, leftpad_k)
    )
    for b in range(requests):
        rows = b if q_edges is None else slice(q_edges[b], q_edges[b + 1])
        lse[rows] = sink
        queries = q[rows][: None if used_q is None else used_q[b]]
        own = b if k_edges is None else slice(k_edges[b], k_edges[b + 1])
        begin = 0 if pads is None else pads[b]
        end = len(k[own]) if used_k is None else used_k[b]
        # Positions count stored keys. Those before the first query's window may hold anything.
        first_position = end - len(queries)
        if left >= 0:
            begin = max(begin, first_position - left)
        if begin >= end or len(queries) == 0:
            continue
        if block_table is None:
            keys, values = k[own][begin:end], v[own][begin:end]
        else:
            keys, values = (_unpage(cache, block_table[b], begin, end) for cache in (k, v))
        keys, values = (x.to(precision).transpose(0, 1).contiguous() for x in (keys, values))

        height = max(_BLOCK_ELEMENTS // (q_heads * (end - begin)), 1)
        for top in range(0, len(queries), height):
            block = queries[top : top + height].to(precision).transpose(0, 1)
            count, position = block.shape[1], first_position + top
            low = begin if left < 0 else max(begin, position - left)
            high = end if right < 0 else min(end, position + count + right)
            if low >= high:
                continue
            near = slice(low - begin, high - begin)
            ahead = torch.arange(low, high, device=device) - torch.arange(
                position, position + count, device=device
            ).unsqueeze(1)

            logits = block.reshape(kv_heads, group * count, -1) @ keys[:, near].mT
            logits = logits.view(kv_heads, group, count, -1) * scales[b]
            if softcap:
                logits = softcap * torch.tanh(logits / softcap)
            if alibi_slopes is not None:
                logits -= (slopes[b] * ahead.abs()).to(precision)
            if left >= 0:
                logits.masked_fill_(ahead < -left, -torch.inf)
            if right >= 0:
                logits.masked_fill_(ahead > right, -torch.inf)
            sink_column = sink.view(kv_heads, group, 1, 1).expand(-1, -1, count, 1)
            logits = torch.cat([logits, sink_column], dim=-1)
            if average is None:
                weights, total = softmax(logits)
                result = weighted_sum(weights, values[:, near])
            else:
                sizes = block.norm(dim=-1).view(kv_heads, group, count, 1) * scales[b]
                sizes = sizes * keys[:, near].norm(dim=-1).amax(-1).view(-1, 1, 1, 1)
                result, total = average(logits, values[:, near], sizes)
            result = result * gains[b]

            out[rows][top : top + count] = result.reshape(q_heads, count, -1).transpose(0, 1)
            lse[rows][top : top + count] = total.reshape(q_heads, count).T
    return out, lse.mT.contiguous()


def decode(k: torch.Tensor, v: torch.Tensor, kv_format: str) -> tuple[torch.Tensor, torch.Tensor]:
    """The keys and values that a compact cache stands for, as docs/caches.md defines them."""
    if kv_format == "fp8_ds_mla":
        scales = k[..., 512:528].contiguous().view(torch.float32).repeat_interleave(128, dim=-1)
        v = k[..., :512].view(torch.float8_e4m3fn).double() * scales
        return torch.cat([v, k[..., 528:].contiguous().view(torch.bfloat16).double()], -1), v
    kinds: dict[str, tuple[tuple[torch.dtype | str, ...], bool]] = {
        "int_k8v4": ((torch.int8, "paired"), True),
        "int8_per_token_head": ((torch.int8, torch.int8), False),
        "int4_per_token_head": (("nibbles", "nibbles"), True),
        "fp8_per_token_head": ((torch.float8_e4m3fn,) * 2, False),
        "fp8_fnuz_per_token_head": ((torch.float8_e4m3fnuz,) * 2, False),
    }
    codes, rotated = kinds[kv_format]
    k, v = _decode_rows(k, codes[0]), _decode_rows(v, codes[1])
    return (_unrotate(k), _unrotate(v)) if rotated else (k, v)


def _decode_rows(rows: torch.Tensor, kind: torch.dtype | str) -> torch.Tensor:
    codes, scale = rows[..., :-4], rows[..., -4:].clone(memory_format=torch.contiguous_format)
    if isinstance(kind, torch.dtype):
        return codes.view(kind).double() * scale.view(torch.float32)
    codes = torch.stack([codes % 16, codes // 16], dim=-1).flatten(-2).double()
    if kind == "nibbles":
        zero = scale[..., :1] % 16
        scale[..., :1] -= zero
        return (codes - zero) * scale.view(torch.float32)
    group = torch.arange(codes.shape[-1], device=rows.device) % 8 // 4
    low, exponent = scale[..., 2 * group], scale[..., 2 * group + 1].double()
    return (codes - low % 16) * (1 + low // 16 / 16) * 2 ** (exponent - 127)


def _unrotate(rows: torch.Tensor) -> torch.Tensor:
    hadamard = torch.ones(1, 1)
    while rows.shape[-1] % (2 * len(hadamard)) == 0:
        hadamard = torch.kron(torch.tensor([[1.0, 1.0], [1.0, -1.0]]), hadamard)
    block, generator = len(hadamard), torch.Generator().manual_seed(0x9E3779B9)
    signs = 2 * torch.bernoulli(torch.full((block,), 0.5), generator=generator) - 1
    inverse = (hadamard * signs / block).to(rows)
    return (rows.unflatten(-1, (-1, block)) @ inverse).flatten(-2)


def _pack_listed(
    k: torch.Tensor, v: torch.Tensor, indices: torch.Tensor, counts: torch.Tensor | None
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """The keys and values that each query lists, one query after another, and where each starts."""
    listed = (indices >= 0) & (indices < k.shape[0] * k.shape[1])
    if counts is not None:
        listed &= torch.arange(indices.shape[1], device=indices.device) < counts[:, None]
    k, v = (x.flatten(0, 1).view(torch.uint8)[indices[listed].long()].view(x.dtype) for x in (k, v))
    return k, v, torch.nn.functional.pad(listed.sum(1).cumsum(0), (1, 0))


def _unpage(cache: torch.Tensor, pages: torch.Tensor, begin: int, end: int) -> torch.Tensor:
    """Tokens `begin` to `end` of the request that owns `pages`."""
    page_size = cache.shape[1]
    first, offset = divmod(begin, page_size)
    wanted = pages[first : (end - 1) // page_size + 1].long()
    tokens = cache.view(torch.uint8)[wanted].view(cache.dtype).flatten(0, 1)
    return tokens[offset : offset + end - begin]
