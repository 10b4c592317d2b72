"""ScaledAdam (Yao et al., Zipformer, 2023) on flat buffers, with every decision on the device.

All tensors lie in one `[rows, ROW]` buffer, each padded to whole rows. A per-tensor number is then
a column that broadcasts, and the whole model updates in one sequence of operator calls.
"""

from collections.abc import Callable, Iterable, Iterator
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor, nn

BETA1, BETA2 = 0.9, 0.98
EPSILON = 1e-8
SCALAR_LR_SCALE = 0.1  # for one-element tensors, and for the size of the others
MIN_RMS, MAX_RMS = 1e-5, 3.0
SCALAR_MAX = 10.0
SIZE_PERIOD = 4
CLIPPING_SCALE = 2.0
CLIPPING_PERIOD = 100
EARLY_THRESHOLDS = (10, 20, 40)  # updates at which a looser threshold is set from fewer norms

ROW = 256
CPU_BLOCK = 2048  # rows at a time, so that the dozen passes over them stay in the cache


class ScaledAdam:
    """Takes over the storage of the parameters and of their gradients; make it before DDP."""

    def __init__(self, named_parameters: Iterable[tuple[str, nn.Parameter]]) -> None:
        self.parameters = dict(named_parameters)
        device = next(iter(self.parameters.values())).device
        sizes = [parameter.numel() for parameter in self.parameters.values()]
        rows = [-(-size // ROW) for size in sizes]
        self._starts = [0, *accumulate(rows)]
        self._offsets = torch.tensor(self._starts, device=device)
        self._owner = torch.repeat_interleave(torch.tensor(rows)).to(device)
        self._sizes = torch.tensor(sizes, device=device)
        self._scalar = self._sizes == 1
        self._scalar_rows = self._offsets[:-1][self._scalar]

        self.weights, self.grads, self.exp_avg_sq, self.delta = (
            torch.zeros(sum(rows), ROW, device=device) for _ in range(4)
        )
        weights, grads = self.unpack(self.weights), self.unpack(self.grads)
        for name, parameter in self.parameters.items():
            parameter.data = weights[name].copy_(parameter.detach())
            parameter.grad = grads[name]

        self.updates = torch.zeros((), dtype=torch.int64, device=device)
        self.param_rms = torch.zeros(len(sizes), device=device)
        self.scale_exp_avg_sq = torch.zeros(len(sizes), device=device)
        self.scale_grads = torch.zeros(len(sizes), SIZE_PERIOD, device=device)
        self.model_norms = torch.zeros(CLIPPING_PERIOD, device=device)
        self.threshold = torch.full((), torch.inf, device=device)
        self._slots = torch.arange(CLIPPING_PERIOD, device=device)
        self._early = torch.tensor(EARLY_THRESHOLDS, device=device)
        self._advance: Callable[..., Tensor] = self._decide_and_update

    def compile(self, compiler: Callable[[Callable[..., Tensor]], Callable[..., Tensor]]) -> None:
        """The long sums stay out: kernels tuned on each rank could add them in another order."""
        self._advance = compiler(self._decide_and_update)

    def unpack(self, flat: Tensor) -> dict[str, Tensor]:
        """Views of a flat buffer, shaped and named like the parameters."""
        return {
            name: flat.view(-1)[start * ROW :][: parameter.numel()].view(parameter.shape)
            for (name, parameter), start in zip(self.parameters.items(), self._starts, strict=False)
        }

    def zero_grad(self) -> None:
        self.grads.zero_()

    @torch.no_grad()
    def step(
        self, lr: float, grad_scale: Tensor | float = 1.0, allowed: Tensor | bool = True
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Update from gradients that are `grad_scale` times too large, and zero them.

        If their norm is not finite, or the update is not `allowed`, no state changes. Returns
        whether the update was applied, that norm, and the clipping factor.
        """
        grad_square, weight_square, weight_dot_grad = self._tensor_sums()
        rms = (weight_square / self._sizes).sqrt()
        stored_rms = torch.where(self.updates == 0, rms, self.param_rms)
        importance = torch.where(self._scalar, SCALAR_LR_SCALE, stored_rms)
        norm = (importance.square() * grad_square).sum().sqrt() / grad_scale
        applied = norm.isfinite() & allowed
        rate = torch.full_like(norm, lr)
        clip = self._advance(rate, grad_scale, applied, norm, rms, stored_rms, weight_dot_grad)
        scalars = self.weights[self._scalar_rows, 0]
        self.weights[self._scalar_rows, 0] = scalars.clamp(-SCALAR_MAX, SCALAR_MAX)
        return applied, norm, clip

    def _decide_and_update(
        self,
        lr: Tensor,
        grad_scale: Tensor | float,
        applied: Tensor,
        norm: Tensor,
        rms: Tensor,
        stored_rms: Tensor,
        weight_dot_grad: Tensor,
    ) -> Tensor:
        """Returns the clipping factor."""
        clip = self._clip(norm, applied)
        gain = torch.where(applied, clip / grad_scale, 0)

        resizing = applied & (self.updates % SIZE_PERIOD == SIZE_PERIOD - 1)
        self.param_rms = torch.where(resizing, rms, stored_rms).where(applied, self.param_rms)
        growth = self._size_update(lr, weight_dot_grad * gain, applied, resizing)
        pace = torch.where(self._scalar, SCALAR_LR_SCALE, self.param_rms.clamp(min=MIN_RMS))
        self._update(gain, -lr * pace, growth, applied)
        self.updates += applied
        return clip

    def _blocks(self, *buffers: Tensor) -> Iterator[tuple[Tensor, ...]]:
        if torch.compiler.is_compiling() or not self.weights.is_cpu:
            return iter([buffers])
        return zip(*(buffer.split(CPU_BLOCK) for buffer in buffers), strict=True)

    def _tensor_sums(self) -> Tensor:
        """Σg², Σp² and Σp·g of each tensor, added in a fixed order so that ranks stay equal."""
        per_row = torch.cat(
            [
                torch.stack([g.norm(dim=1).square(), p.norm(dim=1).square(), (p * g).sum(1)], 1)
                for p, g in self._blocks(self.weights, self.grads)
            ]
        )
        return torch.segment_reduce(per_row, "sum", offsets=self._offsets, unsafe=True).T

    def _clip(self, norm: Tensor, applied: Tensor) -> Tensor:
        """Record the norm, renew the threshold from their median when due, and give the factor."""
        count = self.updates
        recording = applied & (count > 0)
        slot = recording & (self._slots == count % CLIPPING_PERIOD)
        self.model_norms = torch.where(slot, norm, self.model_norms)

        # Slots not yet used hold 0 and sort first.
        known = count.clamp(max=CLIPPING_PERIOD)
        middle = (CLIPPING_PERIOD - known + 2 * (known // 4)).clamp(max=CLIPPING_PERIOD - 1)
        threshold = CLIPPING_SCALE * self.model_norms.sort().values.gather(0, middle[None])[0]
        early = (count == self._early).any()
        due = recording & (early | (count % CLIPPING_PERIOD == 0))
        self.threshold = torch.where(due, threshold * (1 + early), self.threshold)
        return (self.threshold / (norm + 1e-20)).clamp(max=1.0)

    def _size_update(
        self, lr: Tensor, scale_grad: Tensor, applied: Tensor, resizing: Tensor
    ) -> Tensor:
        """The fraction by which each tensor grows: Adam on its size, every few updates."""
        slot = applied & (self._slots[:SIZE_PERIOD] == self.updates % SIZE_PERIOD)
        self.scale_grads = torch.where(slot, scale_grad[:, None], self.scale_grads)
        average = self.scale_exp_avg_sq.lerp(
            self.scale_grads.square().mean(1), 1 - BETA2**SIZE_PERIOD
        )
        self.scale_exp_avg_sq = torch.where(resizing, average, self.scale_exp_avg_sq)

        pace = -lr * SCALAR_LR_SCALE * self._bias_correction().sqrt()
        growth = pace * self.scale_grads.sum(1) / (average.sqrt() + EPSILON)
        growth = torch.where(self.param_rms < MIN_RMS, 0, growth).clamp(-0.1, 0.1)
        growth = growth.minimum((MAX_RMS - self.param_rms) / self.param_rms)
        return torch.where(resizing & ~self._scalar, growth, 0)

    def _bias_correction(self) -> Tensor:
        return (1 - BETA2 ** (self.updates + 1).double()).float()

    def _update(self, gain: Tensor, pace: Tensor, growth: Tensor, applied: Tensor) -> None:
        """A skipped update runs the same calls, with a gradient of 0 and no decay."""
        correction = self._bias_correction()
        root = torch.where(correction < 0.99, correction, 1).sqrt()
        decay1, decay2 = torch.where(applied, BETA1, 1.0), torch.where(applied, BETA2, 1.0)
        paces, growths = (((1 - BETA1) * x)[self._owner, None] for x in (pace * root, growth))
        epsilon, moving = EPSILON * root, applied.float()
        for p, g, v, m, row_pace, row_growth in self._blocks(
            self.weights, self.grads, self.exp_avg_sq, self.delta, paces, growths
        ):
            g.mul_(gain).nan_to_num_(0.0)
            v.mul_(decay2).addcmul_(g, g, value=1 - BETA2)
            g.div_(v.sqrt().add_(epsilon))
            m.mul_(decay1).addcmul_(g, row_pace).addcmul_(p, row_growth)
            p.addcmul_(m, moving)
            g.zero_()

    def state_dict(self) -> dict[str, Any]:
        """Views of the live state. Per-tensor entries are keyed by name, under icefall's keys."""
        state: dict[str, Any] = {
            "step": self.updates,
            "model_norms": self.model_norms,
            "model_norm_threshold": self.threshold,
        }
        for key in ("exp_avg_sq", "delta"):
            state[key] = self.unpack(getattr(self, key))
        for key in ("param_rms", "scale_exp_avg_sq", "scale_grads"):
            state[key] = dict(zip(self.parameters, getattr(self, key), strict=True))
        return state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for key, target in self.state_dict().items():
            if isinstance(target, dict):
                for name, view in target.items():
                    view.copy_(state[key][name])
            else:
                target.copy_(state[key])
