"""Launch the kernel that finds where appended tokens go, `csrc/kernels/append.cu`."""

from __future__ import annotations

import torch

from attn_backend.jit.recording import current, temporary
from attn_backend.jit.source import Source
from attn_backend.jit.structs import layout
from attn_backend.kernels.cuda.arguments import address
from attn_backend.kernels.cuda.loader import load
from attn_backend.kernels.cuda.variant import Target

SOURCE = Source("append")
_THREADS = 128


def locate_appended(
    target: Target, lengths: torch.Tensor, added: int, table: torch.Tensor | None, page_size: int
) -> tuple[torch.Tensor, torch.Tensor]:
    """The tokens' slots, and the lengths with them."""
    device, requests = lengths.device, lengths.shape[0]
    slots = temporary(requests * added, torch.int64, device)
    new_lengths = temporary(requests, torch.int32, device)
    arguments = {
        "lengths": lengths.data_ptr(),
        "block_table": address(table),
        "new_lengths": new_lengths.data_ptr(),
        "slots": slots.data_ptr(),
        "length_stride": lengths.stride(0),
        "table_stride": 0 if table is None else table.stride(0),
        "tokens": requests * added,
        "added": added,
        "page_size": page_size,
        "pages": 1 if table is None else table.shape[1],
    }
    parameters = layout(SOURCE.file, "AppendParams")
    kernel = load(SOURCE, parameters, target.arch, device.index, threads=_THREADS)
    kernel.launch(-(-requests * added // _THREADS), parameters.pack(arguments), early=False)
    if current.recording:
        current.recording.given += (lengths, table)
    return slots, new_lengths
