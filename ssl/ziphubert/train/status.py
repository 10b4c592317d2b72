"""The one vector that the host reads from the device for each step."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from ziphubert.train.host_copy import HostCopy
from ziphubert.train.task import Batch, Sums


def _pack(values: dict[str, Tensor]) -> Tensor:
    return torch.cat([value.flatten().double() for value in values.values()])


def _unpack(vector: Tensor, like: dict[str, Tensor]) -> dict[str, Tensor]:
    parts = vector.split([value.numel() for value in like.values()])
    return {name: part.view(like[name].shape) for name, part in zip(like, parts, strict=True)}


def reduce_together(
    values: dict[str, Tensor], add: Callable[[Tensor], Tensor]
) -> dict[str, Tensor]:
    """Sum many small tensors over the ranks in one call."""
    return _unpack(add(_pack(values)), values)


@dataclass(frozen=True)
class StepInput:
    step: int  # from 1
    epoch: int
    batch_in_epoch: int
    lr: float
    batch_count: float
    batches: list[Batch]
    idle_whitens: list[str]  # with the batches' seeds, this fixes every draw
    logged: bool = False


@dataclass(frozen=True)
class Status:
    """How a step went. All ranks see the same, apart from `input`, `whitening` and `peaks`."""

    input: StepInput
    sums: Sums
    seconds: float
    left_out: int
    applied: bool
    updates: int  # applied so far
    backed_off: bool  # a routine float16 overflow
    bad_losses: np.ndarray  # [ranks], true where the loss was not finite
    bad_gradients: np.ndarray  # [ranks], true where the rank's own gradient was not
    grad_norm: float
    loss_scale: float | None  # None outside float16
    stop_signal: int  # 0 unless some rank was told to stop
    save_due: bool
    whitening: np.ndarray
    peaks: np.ndarray  # of each front-end block, in a logged step

    @property
    def bad(self) -> bool:
        return not self.applied and not self.backed_off and self.seconds > 0

    @property
    def culprits(self) -> list[int]:
        """The ranks at fault; rank 0 if only the sum over ranks overflowed."""
        faults = self.bad_losses if self.bad_losses.any() else self.bad_gradients
        return np.flatnonzero(faults).tolist() or [0]


class PendingStatus:
    """A status on its way to the host. Only `read` waits for the device."""

    def __init__(self, input: StepInput, sums: dict[str, Tensor], flags: dict[str, Tensor]) -> None:
        self.input, self._sums, self._like = input, list(sums), sums | flags
        vector = _pack(self._like)
        self._copy = HostCopy([vector], vector.device)

    def read(self) -> Status:
        (vector,) = self._copy.wait()
        values = {k: v.numpy() for k, v in _unpack(vector, self._like).items()}
        return Status(
            self.input,
            sums={name: values[name] for name in self._sums},
            seconds=float(values["seconds"]),
            left_out=int(values["left_out"]),
            applied=bool(values["applied"]),
            updates=int(values["updates"]),
            backed_off=bool(values["backed_off"]),
            bad_losses=values["bad_losses"] > 0,
            bad_gradients=values["bad_gradients"] > 0,
            grad_norm=float(values["grad_norm"]),
            loss_scale=float(values["loss_scale"]) if "loss_scale" in values else None,
            stop_signal=int(values["stop_signals"].max()),
            save_due=bool(values["save_due"]),
            whitening=values["whitening"],
            peaks=values.get("peaks", np.zeros(0)),
        )
