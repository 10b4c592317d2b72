"""GELU followed by a strided convolution, as matrix products on channels-last rows.

`stride` neighbouring rows are one row of `stride` times the width, at no copy, and further taps
are a shifted view of the same memory. Only the input is kept for the backward pass, or its factors.
"""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

# No entry of a product exceeds the product of its factors' norms: 2¹⁴, and float16 holds 65504.
FLOAT16_NORM = 128.0


def product_dtype(x: Tensor) -> torch.dtype:
    device = x.device.type
    return torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else x.dtype


def rows_of_product(left: Tensor, right: Tensor, dtype: torch.dtype) -> Tensor:
    """The rows of a batch of float32 products, as `dtype`."""
    with torch.autocast(left.device.type, enabled=False):
        return torch.bmm(left, right).flatten(0, 1).to(dtype)


def gelu_conv(x: Tensor, weight: Tensor, stride: int, factors: Sequence[Tensor] = ()) -> Tensor:
    """`[rows, inputs]` and a `Conv1d` weight give `[(rows − kernel) // stride + 1, outputs]`.

    If `x` is the `rows_of_product` of two `factors`, the backward pass computes it again.
    """
    by_tap = weight.mT.flatten(1)  # [outputs, kernel × inputs]
    left, right = [factor.detach() for factor in factors] or (None, None)
    return _GeluConv.apply(x.contiguous(), by_tap, stride, product_dtype(weight), left, right)


class _Operand(NamedTuple):
    values: Tensor
    scale: Tensor | None  # the true values are `values * scale`


def _narrow(x: Tensor, dtype: torch.dtype) -> _Operand:
    """Nothing bounds these activations, so for float16 they are rescaled by a power of two."""
    if dtype != torch.float16:
        return _Operand(x.to(dtype), None)
    scale = (x.norm().clamp(min=1e-30) / FLOAT16_NORM).log2().ceil().exp2()
    return _Operand((x / scale).to(dtype), scale)


def _widen(product: Tensor, left: _Operand, right: _Operand) -> Tensor:
    if left.scale is None or right.scale is None:
        return product
    return product.float().mul_(left.scale * right.scale)


def _tap_groups(x: Tensor, weight: Tensor, stride: int) -> Iterator[tuple[Tensor, Tensor]]:
    """Views of `x` and of the matching columns of `weight`: `stride` taps at a time, then one.

    They are plain slices, because torch.compile mishandles writes through `as_strided` or `unfold`.
    """
    width = x.shape[1]
    kernel = weight.shape[1] // width
    outputs, grouped = (len(x) - kernel) // stride + 1, kernel // stride * stride
    for tap in range(0, grouped, stride):
        rows = x[tap : tap + outputs * stride].view(outputs, stride * width)
        yield rows, weight[:, tap * width : (tap + stride) * width]
    for tap in range(grouped, kernel):
        yield x[tap::stride][:outputs], weight[:, tap * width : (tap + 1) * width]


class _GeluConv(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        stride: int,
        dtype: torch.dtype,
        left: Tensor | None,
        right: Tensor | None,
    ) -> Tensor:
        ctx.save_for_backward(x if left is None else None, weight, left, right)
        ctx.stride, ctx.dtype, ctx.input_dtype = stride, dtype, x.dtype
        hidden, taps = _narrow(F.gelu(x), dtype), _narrow(weight, dtype)
        (rows, columns), *others = _tap_groups(hidden.values, taps.values, stride)
        output = rows @ columns.T
        for rows, columns in others:
            output.addmm_(rows, columns.T)
        return _widen(output, hidden, taps)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, left, right = ctx.saved_tensors
        x = rows_of_product(left, right, ctx.input_dtype) if x is None else x
        hidden, taps, grad = (_narrow(part, ctx.dtype) for part in (F.gelu(x), weight, grad_output))
        groups = list(_tap_groups(hidden.values, taps.values, ctx.stride))
        grad_weight = torch.cat([grad.values.T @ rows for rows, _ in groups], dim=1)

        # The recomputed activations are no longer needed: their memory takes their gradient.
        grad_hidden = hidden.values.zero_()
        for rows, columns in groups:
            rows.addmm_(grad.values, columns)
        grad_x = _widen(grad_hidden, grad, taps).to(x.dtype)
        torch.ops.aten.gelu_backward.grad_input(grad_x, x, grad_input=grad_x)
        return grad_x, _widen(grad_weight, grad, hidden).to(weight.dtype), None, None, None, None
