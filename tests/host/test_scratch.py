import weakref

import torch

from attn_backend.kernels import scratch

CPU = torch.device("cpu")


def allocate_for(owner):
    with scratch.shared_by(owner):
        return scratch.allocate(64, CPU)


def test_only_one_owners_plans_share_scratch():
    first = allocate_for("engine")
    assert allocate_for("engine") is first
    assert allocate_for("another engine") is not first
    assert scratch.allocate(64, CPU) is not scratch.allocate(64, CPU)


def test_shared_scratch_goes_with_its_last_plan():
    memory = weakref.ref(allocate_for("engine"))
    assert memory() is None
