"""Build and run the few lines of CUDA that test the emulator itself."""

import struct
from functools import cache

import torch

from tests.emulator import Program

_KERNEL = """
#include "ptx/math.cuh"
#include "ptx/sync.cuh"
#include "ptx/memory.cuh"
extern "C" __global__ void kernel(u32* in, u32* out) {{
  extern __shared__ u32 words[];
  const u32 t = threadIdx.x, base = __cvta_generic_to_shared(words);
#line 1 "body"
{body}
}}
"""


@cache
def _program(body):
    return Program(_KERNEL.format(body=body), "kernel", "#pragma once\nconstexpr int kIsa = 90;")


def run(body, data, *, threads=32, blocks=1, results=None, shared_bytes=1024, **options):
    """`body` reads `data` as `in`, and writes `results` words, by default one per thread."""
    out = torch.zeros(results or threads, dtype=torch.int32)
    parameters = struct.pack("2P", data.data_ptr(), out.data_ptr())
    memory = [data.untyped_storage(), out.untyped_storage()]
    _program(body).launch(blocks, threads, parameters, memory, shared_bytes=shared_bytes, **options)
    return out
