"""Cards that tests describe without having them."""

from attn_backend.spec import Card


def _nvidia(name, arch, multiprocessors, shared_kib):
    return Card(
        vendor="nvidia",
        name=name,
        capability=divmod(arch, 10),
        multiprocessors=multiprocessors,
        shared_bytes=shared_kib * 1024,
    )


def _amd(name, gfx, capability, multiprocessors, shared_kib):
    return Card(
        vendor="amd",
        name=name,
        capability=capability,
        gfx=gfx,
        multiprocessors=multiprocessors,
        shared_bytes=shared_kib * 1024,
    )


CARDS = {
    "sm_60": _nvidia("P100", 60, 56, 48),
    "sm_61": _nvidia("P40", 61, 30, 48),
    "sm_70": _nvidia("V100", 70, 80, 96),
    "sm_75": _nvidia("T4", 75, 40, 64),
    "sm_80": _nvidia("A100", 80, 108, 163),
    "sm_86": _nvidia("RTX 3090", 86, 82, 99),
    "sm_89": _nvidia("RTX 4090", 89, 128, 99),
    "sm_90": _nvidia("H100", 90, 132, 227),
    "sm_100": _nvidia("B200", 100, 148, 227),
    "sm_120": _nvidia("RTX 5090", 120, 170, 99),
    "gfx90a": _amd("MI210", "gfx90a", (9, 0), 104, 64),
    "gfx942": _amd("MI300X", "gfx942", (9, 4), 304, 64),
    "gfx950": _amd("MI355X", "gfx950", (9, 5), 256, 160),
}
