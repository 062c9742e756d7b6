"""The Triton kernels that we launch, ours and Liger's, compile for old and new GPUs, and have 64-bit offsets."""

import os
import subprocess
import sys

import pytest
import torch

from colossal_lite.kernels import bnb, checked, cross_entropy, gated, liger, rotary
from colossal_lite.quantization import formats
from tests.ranks import relative_error, run_unlaunched
from tools import fake_kernels

pytestmark = pytest.mark.skipif(not checked.is_installed("liger_kernel"), reason="needs the gpu extra")
TARGETS = {75: torch.float16, 90: torch.bfloat16}
# As in an 8B model, but for the vocabulary, whose widest block is slow to compile.
SETTINGS = [
    (rotary.KERNEL, (32, 8, 128, 128, torch.float32, False)),
    (rotary.KERNEL, (32, 8, 128, 64, torch.float32, True)),
    *((kernel, (14336, name)) for kernel in (gated.FORWARD, gated.BACKWARD) for name in gated.ACTIVATIONS),
    (cross_entropy.KERNEL, (cross_entropy.Logits(4000), 1.0)),
    (cross_entropy.KERNEL, (cross_entropy.Logits(4000, 0.5, 30.0), None)),
    (formats._DECODE, ("nf4", 64)),
]


def compile_in_place_of_launching(capability):
    import triton
    from triton.backends.compiler import GPUTarget
    from triton.runtime.jit import JITFunction, mangle_type

    def run(kernel, *args, grid, warmup, **kwargs):
        values = dict(zip(kernel.arg_names, args, strict=False)) | kwargs
        options = {name: values.pop(name) for name in list(values) if name not in kernel.arg_names}
        values = {p.name: values.get(p.name, p.default) for p in kernel.params}
        fixed = {p.name: values[p.name] for p in kernel.params if p.is_constexpr or values[p.name] is None}
        types = {name: "constexpr" if name in fixed else mangle_type(value) for name, value in values.items()}
        built = triton.compile(
            triton.compiler.ASTSource(kernel, types, fixed), GPUTarget("cuda", capability, 32), options
        )
        print(kernel.__name__, f"sm_{capability}" in built.asm["ptx"] and len(built.asm["cubin"]) > 0)

    JITFunction.run = run
    for kernel, settings in SETTINGS:
        kernel.fused(*kernel.example(lambda *shape: torch.randn(shape).to(TARGETS[capability]), *settings))


def test_they_compile_for_a_t4_and_an_h100(tmp_path):
    assert {kernel for kernel, _ in SETTINGS} == {kernel for kernel in checked.KERNELS if kernel.needs != "torch"}
    environment = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    lines = subprocess.check_output([sys.executable, "-m", __name__], env=environment, text=True).splitlines()
    assert [line.split()[1] for line in lines] == ["True"] * len(SETTINGS) * len(TARGETS)


def past_two_billion():
    """Runs only the last program of each launch, on tensors of which no other page is ever touched."""
    from triton.runtime.interpreter import interpreter_builder

    from colossal_lite.kernels import triton_4bit

    def last_program_alone(_, run, kernel, *args, grid, **kwargs):
        interpreter_builder.set_grid_idx = lambda *_: setattr(interpreter_builder, "grid_idx", (grid[0] - 1, 0, 0))
        run(kernel, *args, grid=(1,), **kwargs)

    def ending_in(row):
        tensor = torch.empty(rows, *row.shape, dtype=row.dtype)
        tensor[-1] = row
        return tensor

    fake_kernels.route_triton(last_program_alone)
    torch.manual_seed(0)
    width, rows = 2048, (1 << 20) + 1
    first, second, third = torch.randn(3, 1, width).half()
    pairs = []
    for name in gated.ACTIVATIONS:
        inputs = [ending_in(row[0]) for row in (first, second, third)]
        pairs.append((liger.gate(*inputs[:2], name)[-1:], gated.FORWARD.plain(first, second, name)))
        actual = [grad[-1:].clone() for grad in liger.gate_backward(*inputs, name)]
        pairs += zip(actual, gated.BACKWARD.plain(first.clone(), second.clone(), third, name), strict=True)

    logits, labels = ending_in(first[0]), torch.full((rows,), 7)
    actual = liger.cross_entropy(logits, labels, None, 1.0)[-1:], logits[-1:]
    pairs += zip(
        actual, cross_entropy.KERNEL.plain(first.clone(), labels[:1], cross_entropy.Logits(width), 1.0), strict=True
    )

    heads, table = first.view(16, 128), third[0, :64].repeat(2)
    inputs = [ending_in(heads)[None].transpose(1, 2) for _ in range(2)]
    actual = liger.rotate(*inputs, *[ending_in(table)[None]] * 2, False)
    expected = rotary.KERNEL.plain(*[heads[None, :, None]] * 2, *[table[None, None]] * 2, False)
    pairs += [(ours[:, :, -1:].clone(), theirs) for ours, theirs in zip(actual, expected, strict=True)]

    codes, cpu = torch.randint(256, (width // 2,), dtype=torch.uint8), torch.device("cpu")
    scales = (
        ending_in(torch.full((32,), 200, dtype=torch.uint8)).flatten(),
        torch.ones(rows // 8 + 1),
        torch.tensor(0.5),
    )
    levels, scale_levels = bnb.levels("nf4", cpu), bnb.dynamic_map(True, cpu)
    dense = triton_4bit.decode(ending_in(codes).flatten(), scales, (levels, scale_levels), 64, 256, dtype=torch.float16)
    expected = levels[torch.stack([codes >> 4, codes & 15], 1).flatten().long()] * (scale_levels[200] + 0.5)
    assert len(dense) > 1 << 31
    return [relative_error(*pair) for pair in (*pairs, (dense[-width:], expected))]


def test_their_offsets_reach_past_two_billion_elements():
    errors = run_unlaunched(1, past_two_billion)[0]
    assert len(errors) == 11 and all(error < 2e-3 for error in errors)


if __name__ == "__main__":
    for target in TARGETS:
        compile_in_place_of_launching(target)
