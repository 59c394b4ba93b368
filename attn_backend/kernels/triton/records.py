"""The kernels' parameters.

One class serves three times: it holds Triton's type names in a signature, numbers in a launch and
Triton's values in a kernel. An address of 0 stands for an absent tensor. Strides count elements.
"""

from __future__ import annotations

from typing import Any, NamedTuple


class Tokens(NamedTuple):
    """A tensor of [pages or requests, tokens, heads, columns]. A packed one has no outer stride."""

    address: Any
    outer_stride: Any = "i64"
    token_stride: Any = "i64"
    head_stride: Any = "i64"


class Factor(NamedTuple):
    """A float32 for each request and head. A stride of 0 repeats the value."""

    address: Any = "*fp32"
    request_stride: Any = "i64"
    head_stride: Any = "i64"


class Logits(NamedTuple):
    """What turns q·k into a logit."""

    softmax_scale: Any = "fp32"
    softcap: Any = "fp32"
    request_scales: Factor = Factor()
    q_descale: Factor = Factor()
    k_descale: Factor = Factor()
    alibi_slopes: Factor = Factor()


class Results(NamedTuple):
    """Where finished rows go, and what finishes them."""

    out: Tokens
    lse: Tokens = Tokens("*fp32")
    v_descale: Factor = Factor()
    sinks_float32: Any = "*fp32"  # At most one of the three is present.
    sinks_float16: Any = "*fp16"
    sinks_bfloat16: Any = "*bf16"


class Paging(NamedTuple):
    """Without a table, a request's keys are one page, which has the request's number."""

    block_table: Any = "*i32"
    table_stride: Any = "i64"
    page_size: Any = "i32"


class Lengths(NamedTuple):
    """A `Batch`."""

    cu_seqlens_q: Any = "*i32"
    cu_seqlens_k: Any = "*i32"
    seqused_q: Any = "*i32"
    seqused_k: Any = "*i32"
    leftpad_k: Any = "*i32"
    requests: Any = "i32"
    padded_queries: Any = "i32"
    key_room: Any = "i32"  # of a padded k, or of a row of the block table


class Geometry(NamedTuple):
    kv_heads: Any = "i32"
    group_size: Any = "i32"
    window_left: Any = "i32"  # No bound is a large number here, not -1.
    window_right: Any = "i32"
    key_alignment: Any = "i32"  # A tile's first key is rounded down to a multiple of this.


class Splitting(NamedTuple):
    """How the planner cuts a batch into items."""

    tile_rows: Any = "i32"
    tile_span: Any = "i32"  # the most keys that the window lets one tile see
    least_keys: Any = "i32"  # of a split
    most_splits: Any = "i32"  # of a tile
    slots: Any = "i32"  # splits of all tiles together, which fill the card once
    items: Any = "i32"  # the room in the work list


class WorkList(NamedTuple):
    """An item is one split of one tile of query rows, and is run once for each KV head.

    The items of tiles that have several splits also get a slot, for their partial result.
    """

    counts: Any = "*i32"  # items, slots
    requests: Any = "*i32"  # [requests, the fields of Request]
    item_owners: Any = "*i32"  # each item's request
    slot_owners: Any = "*i32"  # each slot's request


class Request(NamedTuple):
    first_row: Any  # in a packed q; 0 in a padded one
    rows: Any  # tokens of q and out
    queries: Any  # the leading tokens that see keys
    first_key: Any  # in a packed k, else in the request's own padded or paged keys
    keys: Any
    splits: Any  # of each of its tiles
    first_item: Any
    first_slot: Any


class Softmax(NamedTuple):
    """Attention over the keys so far: `output / row_sum`, with weights relative to `row_max`.

    As a parameter it is the scratch for partial results, each part [slots, KV heads, rows, ...].
    """

    row_max: Any = "*fp32"  # in units of log 2
    row_sum: Any = "*fp32"
    output: Any = "*fp32"


class Store(NamedTuple):
    """The keys' or the values' half of a cache write."""

    new: Tokens
    cache: Tokens
    descale: Factor = Factor()
