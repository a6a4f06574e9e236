"""The engine's number formats, written again in torch from their definitions.

Each function rounds a tensor to its format along the last dimension, and widens it again to float32.
"""

from collections.abc import Callable

import torch
from torch import Tensor

Rounding = Callable[[Tensor], Tensor]
BLOCK = 32


def divide(x: Tensor, divisor: float) -> Tensor:
    # On a GPU, torch divides by a plain number through its reciprocal, which can differ in the last bit.
    return x / torch.full_like(x, divisor)


def reciprocal_or_zero(scale: Tensor) -> Tensor:
    return torch.where(scale == 0, 0.0, scale.reciprocal())


def q8_0(x: Tensor) -> Tensor:
    blocks = x.float().unflatten(-1, (-1, BLOCK))
    scale = divide(blocks.abs().amax(-1, keepdim=True), 127)
    scaled = blocks * reciprocal_or_zero(scale)
    codes = (scaled.abs() + 0.5).floor() * scaled.sign()
    return (codes * scale.half().float()).flatten(-2)


def q4_0(x: Tensor) -> Tensor:
    blocks = x.float().unflatten(-1, (-1, BLOCK))
    scale = divide(blocks.gather(-1, blocks.abs().argmax(-1, keepdim=True)), -8)
    codes = (blocks * reciprocal_or_zero(scale) + 8.5).floor().clamp(max=15) - 8
    return (codes * scale.half().float()).flatten(-2)


def fp8_rows(x: Tensor) -> Tensor:
    largest = x.float().abs().amax(-1, keepdim=True).clamp(min=1e-30)
    codes = (x.float() * (torch.full_like(largest, 448) / largest)).to(torch.float8_e4m3fn)
    return codes.float() * divide(largest, 448)


def int8_rows(x: Tensor) -> Tensor:
    scale = divide(x.float().abs().amax(-1, keepdim=True), 127)
    return (x.float() * reciprocal_or_zero(scale)).round() * scale


# For each value of `--quantize`.
LAYER_WEIGHTS: dict[str, Rounding] = {"q8_0": q8_0, "q4_0": q4_0, "fp8": fp8_rows}
EMBEDDING_AND_HEAD: dict[str, Rounding] = {"q8_0": q8_0, "q4_0": q8_0}
