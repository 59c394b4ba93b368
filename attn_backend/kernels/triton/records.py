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


class Sinks(NamedTuple):
    """One logit for each query head. At most one of the three is present."""

    float32: Any = "*fp32"
    float16: Any = "*fp16"
    bfloat16: Any = "*bf16"


class Results(NamedTuple):
    """Where finished rows go, and what finishes them."""

    out: Tokens
    lse: Tokens = Tokens("*fp32")
    v_descale: Factor = Factor()
    sinks: Sinks = Sinks()
    out_descale: Factor = Factor()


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
    key_alignment: Any = "i32"  # A tile's first step starts at a multiple of this.


class Splitting(NamedTuple):
    """How the planner divides a batch into tiles of rows, and their keys into KV splits."""

    tile_rows: Any = "i32"
    tile_span: Any = "i32"  # the most keys that the window lets one tile see
    step_keys: Any = "i32"  # A split is a whole number of the attention kernel's steps.
    least_keys: Any = "i32"  # of a split
    most_splits: Any = "i32"  # of a tile
    slots: Any = "i32"  # splits of all tiles together, which fill the card once
    work_tiles: Any = "i32"  # the room in the work list


class WorkList(NamedTuple):
    """Tables of int32 records, which the planner writes."""

    counts: Any = "*i32"  # work tiles, slots
    requests: Any = "*i32"  # a Request for each request
    tiles: Any = "*i32"  # a WorkTile for each work tile
    slots: Any = "*i32"  # a SplitTile for each slot
    allotments: Any = "*i32"  # the planner's scratch: an Allotment for each request
    owners: Any = "*i32"  # the planner's scratch: each work tile's request


class Request(NamedTuple):
    first_row: Any  # in a packed q; 0 in a padded one
    rows: Any  # tokens of q and out
    queries: Any  # the leading tokens that see keys
    first_key: Any  # in a packed k, else in the request's own padded or paged keys
    keys: Any


class Allotment(NamedTuple):
    """A request's or a node's share of the work list."""

    splits: Any  # of each of its tiles of rows
    first_work_tile: Any
    first_slot: Any  # of a node: the part that its first split gives


class WorkTile(NamedTuple):
    """A tile of rows and a range of keys. It is run once for each KV head."""

    request: Any  # whose rows these are
    first_row: Any  # among that request's rows
    key_request: Any  # whose keys these are
    first_key: Any  # among that request's keys
    end_key: Any
    slot: Any  # for the partial result; NO_SLOT if these are all the keys that the rows see


class SplitTile(NamedTuple):
    """A tile of rows, and the slots whose partial results merge into its output."""

    request: Any
    first_row: Any
    first_slot: Any
    splits: Any


class Sharing(NamedTuple):
    """What the planner may share. Costs count reads of one key by a request's own tile."""

    queries: Any = "i32"  # the most of a request that shares
    tokens: Any = "i32"  # the most of all such requests together
    depth: Any = "i32"  # the most nodes of a request
    height: Any = "i32"  # tokens of a gathered tile
    least_keys: Any = "i32"  # of a node's KV split
    first_row: Any = "i32"  # of the parts, which follow the slots
    key_cost: Any = "fp32"  # of a gathered tile, for each key
    tile_cost: Any = "fp32"
    part_cost: Any = "fp32"  # for each token of a node
    least_gain: Any = "fp32"  # of all nodes together


class SharedWork(NamedTuple):
    """The tables of shared prefixes. A node's number is its request's * `depth` + its level."""

    counts: Any = "*i32"  # gathered work tiles; requests up to the last that shares; most rows
    saved_keys: Any = "*i64"
    nodes: Any = "*i32"  # a Node for each node
    allotments: Any = "*i32"  # an Allotment for each node
    owners: Any = "*i32"  # each gathered work tile's node
    part_owners: Any = "*i32"  # a PartOwner for each token of each node
    parts: Any = "*i32"  # a Parts for each request
    depths: Any = "*i32"  # the planner's scratch: each request's count of nodes
    first_own_keys: Any = "*i32"  # the planner's scratch: where each request's last node ends


class Node(NamedTuple):
    """Keys that several requests share. Each of them has a copy of this record."""

    first_key: Any
    end_key: Any
    first_token: Any  # in `part_owners`
    tokens: Any  # 0 in all copies but one


class PartOwner(NamedTuple):
    request: Any
    token: Any  # among that request's


class Parts(NamedTuple):
    """A request's partial results, [parts, KV heads, rows]. Its nodes' come before its own."""

    of_nodes: Any  # 0 if it shares nothing
    first_row: Any  # in the scratch
    rows: Any  # 0 likewise


class Softmax(NamedTuple):
    """Attention over the keys so far: `output / row_sum`, with weights relative to `row_max`.

    As a parameter it is the scratch for partial results, each part [slots, KV heads, rows, ...].
    """

    row_max: Any = "*fp32"  # the largest logit
    row_sum: Any = "*fp32"
    output: Any = "*fp32"


class Store(NamedTuple):
    """The keys' or the values' half of a cache write."""

    new: Tokens
    cache: Tokens
    descale: Factor = Factor()
