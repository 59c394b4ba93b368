"""Train a transformers model under FSDP2, with each batch's tokens spread over the ranks.

    torchrun --standalone --nproc-per-node=2 examples/context_parallel.py

It uses NCCL if each process has a GPU, and else gloo on the CPU. The model is a small gpt-oss, with
windows and sinks, so that each rank can also train a whole copy and compare.
"""

import argparse
import os
from copy import deepcopy

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from transformers import AutoModelForCausalLM, GptOssConfig

from attn_backend.integrations.transformers import ContextParallel
from attn_backend.parallel import RingCore, UlyssesCore

CORES = {"ring": RingCore, "ulysses": UlyssesCore}
parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--core", choices=CORES, default="ring")
options = parser.parse_args()

on_gpus = torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])
device = torch.device(f"cuda:{os.environ['LOCAL_RANK']}" if on_gpus else "cpu")
if on_gpus:
    torch.cuda.set_device(device)
dist.init_process_group("nccl" if on_gpus else "gloo")
mesh = init_device_mesh(device.type, (dist.get_world_size(),))

torch.manual_seed(0)  # Every rank starts from the same weights, and draws the same batches.
config = GptOssConfig(
    vocab_size=256,
    hidden_size=64,
    intermediate_size=64,
    num_hidden_layers=2,
    num_attention_heads=8,
    num_key_value_heads=2,
    num_local_experts=2,
    num_experts_per_tok=2,
    sliding_window=32,
    initializer_range=0.1,
)
model = AutoModelForCausalLM.from_config(config, attn_implementation="attn_backend").to(device)
whole = deepcopy(model)

# These lines are all that it takes.
ContextParallel(model, CORES[options.core])
for layer in model.model.layers:
    fully_shard(layer, mesh=mesh)
fully_shard(model, mesh=mesh)

optimisers = [torch.optim.SGD(each.parameters(), lr=0.05) for each in (model, whole)]
positions = torch.cat([torch.arange(length) for length in (150, 7, 100)])[None].to(device)
edges = torch.tensor([0, 150, 157, 257], dtype=torch.int32, device=device)
packing = {"position_ids": positions, "cu_seq_lens_q": edges, "cu_seq_lens_k": edges}
for step in range(3):
    tokens = torch.randint(config.vocab_size, positions.shape).to(device)
    labels = tokens.masked_fill(positions == 0, -100)  # No document predicts the next one's start.
    batch = {"input_ids": tokens, "labels": labels, "use_cache": False, **packing}
    loss, expected = model(**batch).loss, whole(**batch).loss
    loss.backward()
    expected.backward()

    torch.testing.assert_close(loss, expected)
    for sharded, own in zip(model.parameters(), whole.parameters(), strict=True):
        torch.testing.assert_close(sharded.grad.full_tensor(), own.grad, atol=1e-5, rtol=1e-3)
    if dist.get_rank() == 0:
        print(f"step {step}: the loss, {loss.item():.4f}, and the gradients equal one process's")
    for optimiser in optimisers:
        optimiser.step()
        optimiser.zero_grad()
dist.destroy_process_group()
