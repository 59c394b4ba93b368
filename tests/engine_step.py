"""A plan over buffers that keep their addresses from step to step, as an engine's do."""

import torch

from attn_backend import Batch, Limits, Plan, Problem, Scoring

REQUESTS, PAGES, TABLE_WIDTH = 48, 700, 400


def limits_and_batches(kernel):
    """Limits that select the decode or prefill kernel, and very different batches within them."""
    decodes = [
        ((1, 6000), (2, 90), (1, 1)),
        tuple((1, 3 + 7 * i) for i in range(40)),
        ((0, 0), (0, 70)),
        ((2, 5000),),
    ]
    if kernel == "decode":
        return Limits(requests=REQUESTS, tokens=2 * REQUESTS, query_len=2), decodes
    prompts = [((1, 6000), (70, 2000), (1, 30)), ((200, 200), (9, 1500))]
    return Limits(requests=REQUESTS, tokens=256), prompts + decodes


class EngineStep:
    """Holds any paged case with per-request scales that is shaped like the given one."""

    LAYER_SCALE = 0.25

    def __init__(self, target, case, limits):
        def buffer(*shape, dtype):
            return torch.zeros(shape, device=target.device).to(dtype)

        dtype = target.dtype(case.q_dtype)
        out_dtype = torch.float16 if dtype == torch.float16 else torch.bfloat16
        q_heads, size = case.kv_heads * case.group_size, case.head_size
        self.q = buffer(limits.tokens, q_heads, size, dtype=dtype)
        self.k, self.v = buffer(2, PAGES, case.page_size, case.kv_heads, size, dtype=dtype)
        self.out = buffer(limits.tokens, q_heads, size, dtype=out_dtype)
        self.lse = buffer(q_heads, limits.tokens, dtype=torch.float32)
        self.edges = buffer(REQUESTS + 1, dtype=torch.int32)
        self.key_counts = buffer(REQUESTS, dtype=torch.int32)
        self.table = buffer(REQUESTS, TABLE_WIDTH, dtype=torch.int32)
        self.scales = torch.ones(REQUESTS, device=target.device)
        self.scoring = Scoring(softmax_scale=self.LAYER_SCALE, request_scales=self.scales)
        problem = Problem(
            q_heads=q_heads,
            kv_heads=case.kv_heads,
            head_size=size,
            value_size=size,
            q_dtype=dtype,
            kv_dtype=dtype,
            out_dtype=out_dtype,
            page_size=case.page_size,
            window=(case.window[0], 0),
        )
        self.plan = Plan(problem, limits, target.device, kernel=target.family)

    def load(self, inputs):
        """Copy a case in. The requests beyond its own are empty, as under a padded graph."""
        tensors = inputs.tensors
        self.edges.fill_(sum(inputs.rows))
        self.key_counts.zero_()
        self.table.zero_()
        self.out.fill_(torch.nan)
        self.lse.fill_(torch.nan)
        for buffer, source in (
            (self.q, tensors["q"]),
            (self.k, tensors["k"]),
            (self.v, tensors["v"]),
            (self.edges, tensors["cu_seqlens_q"]),
            (self.key_counts, tensors["seqused_k"]),
            (self.table, tensors["block_table"]),
            (self.scales, tensors["softmax_scale"] / self.LAYER_SCALE),
        ):
            buffer[tuple(map(slice, source.shape))] = source

    def update(self, requests=REQUESTS):
        lengths = {"cu_seqlens_q": self.edges, "seqused_k": self.key_counts}
        self.plan.update(Batch(requests=requests, block_table=self.table, **lengths))

    def run(self):
        self.plan.run(self.q, self.k, self.v, self.scoring, out=self.out, lse=self.lse)
