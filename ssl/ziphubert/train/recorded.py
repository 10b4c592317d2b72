"""The Zipformer's forward and backward pass, recorded once for each shape and then replayed.

It makes nearly all of a step's operator calls, which a fast GPU would have to wait for. Each
gradient site is a piece of its own in the recording, so one that does not fire costs nothing.
"""

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ziphubert.model.draws import HostDraws
from ziphubert.model.regularisers import Regularisers
from ziphubert.model.sites import GradientSite
from ziphubert.model.tensor_draws import Tables, TensorDraws, report_metrics
from ziphubert.model.zipformer import Zipformer
from ziphubert.train.cuda_graphs import Buffers, Piece, Recorder
from ziphubert.train.precision import autocast

# Batches are padded to a multiple of it. That leaves few shapes, and aligns attention's products.
FRAME_STEP = 32
MAX_RECORDINGS = 128  # further shapes run unrecorded
FORWARD, BACKWARD = "forward", "backward"


class _Results(NamedTuple):
    output: Tensor
    grad_x: Tensor
    metrics: Tensor


@dataclass(frozen=True)
class _Recording:
    inputs: list[Tensor]  # the frames, the lengths, the `Tables` and the position tables
    grad_output: Tensor
    results: _Results
    pieces: list[Piece]

    def replay(self, *labels: Hashable) -> None:
        wanted = set(labels)
        for label, replay in self.pieces:
            if label in wanted:
                replay()


class RecordedZipformer:
    def __init__(self, zipformer: Zipformer, sites: Regularisers, dtype: torch.dtype) -> None:
        self.zipformer, self.sites, self.dtype = zipformer, sites, dtype
        self.recordings: dict[torch.Size, _Recording] = {}
        self._parameters = list(zipformer.parameters())
        self._recorder, self._buffers = Recorder(sites.device), Buffers()

    def __call__(
        self, x: Tensor, lengths: Tensor | None, draws: HostDraws, *, notify: bool = False
    ) -> tuple[Tensor, list[Tensor]]:
        """As the Zipformer, but without the stacks' outputs.

        The backward pass adds to the parameters' gradients itself. With `notify` their hooks run
        afterwards, which DDP waits for.
        """
        rows, frames, width = x.shape
        shape = torch.Size([rows, frames + -frames % FRAME_STEP, width])
        full = len(self.recordings) >= MAX_RECORDINGS
        if not x.requires_grad or (full and shape not in self.recordings):
            return self.zipformer(x, lengths, draws)
        inputs = [
            F.pad(x.detach(), (0, 0, 0, shape[1] - frames)),
            torch.full((rows,), frames, device=x.device) if lengths is None else lengths,
            *Tables.of(draws, self.sites),
            *self.zipformer.position_tables(frames, x.device, draws, shape[1]),
        ]
        if shape not in self.recordings:
            self.recordings[shape] = self._record(inputs)
        recording = self.recordings[shape]
        for place, value in zip(recording.inputs, inputs, strict=True):
            place.copy_(value)
        return _Replay.apply(x, recording, draws, *(self._parameters if notify else ())), []

    def _record(self, inputs: list[Tensor]) -> _Recording:
        # A first run compiles and tunes the kernels, which cannot happen in a recording.
        with self._recorder.trial():
            trial = self._run(inputs, None, lambda _: None)[0]
        inputs = [self._buffers.like(n, value).copy_(value) for n, value in enumerate(inputs)]
        results = _Results(*map(self._buffers.like, _Results._fields, trial))
        grad_output = results.output  # which has been copied out by then
        del trial
        with self._recorder.recording(FORWARD) as pieces:
            found, grads = self._run(inputs, results.output, self._recorder.cut)
            results.grad_x.copy_(found.grad_x)
            results.metrics.copy_(found.metrics)
            totals = [p.grad for p in self._parameters if p.grad is not None]
            torch._foreach_add_(totals, _converted(grads, [total.dtype for total in totals]))
        return _Recording(inputs, grad_output, results, pieces)

    def _run(
        self, inputs: list[Tensor], exchange: Tensor | None, cut: Callable[[Hashable], None]
    ) -> tuple[_Results, Sequence[Tensor]]:
        """Both passes, and the parameters' gradients.

        The forward pass leaves its output in `exchange`, and the backward pass reads its gradient
        from there.
        """

        @contextmanager
        def section(site: GradientSite) -> Iterator[None]:
            cut(site)
            yield
            cut(BACKWARD)

        x, lengths, keep, numbers, loss_factor, *positions = inputs
        x, draws = (
            x.detach().requires_grad_(),
            TensorDraws(Tables(keep, numbers, loss_factor), section),
        )
        weights = self._weights()

        def passes() -> tuple[_Results, Sequence[Tensor]]:
            with autocast(x.device, self.dtype):
                output, _ = self.zipformer.run_stacks(x, lengths, positions, draws)
            grad = torch.zeros_like(output) if exchange is None else exchange.copy_(output.detach())
            cut(BACKWARD)
            # A recording must end in the thread that began it.
            with torch.autograd.set_multithreading_enabled(False), autocast(x.device, torch.float):
                wanted = [x, draws.probes, *weights.values()]
                grad_x, metrics, *grads = torch.autograd.grad(output, wanted, grad)
            return _Results(output.detach(), grad_x, metrics), grads

        return torch.func.functional_call(_Within(self.zipformer), weights, (passes,))

    def _weights(self) -> dict[str, Tensor]:
        """Stand-ins without DDP's hooks. What autocast would convert one by one is converted."""
        named = dict(_Within(self.zipformer).named_parameters())
        linear = (m for m in self.zipformer.modules() if isinstance(m, nn.Linear))
        narrow = {parameter for module in linear for parameter in module.parameters()}
        dtypes = [self.dtype if p in narrow else p.dtype for p in named.values()]
        values = _converted([p.detach() for p in named.values()], dtypes)
        return {name: value.requires_grad_() for name, value in zip(named, values, strict=True)}


def _converted(tensors: Sequence[Tensor], dtypes: Sequence[torch.dtype]) -> list[Tensor]:
    """Contiguous, and in a few kernels for all of them."""
    results, targets, sources = [], [], []
    for tensor, dtype in zip(tensors, dtypes, strict=True):
        # A view by the shape also mends the strides of single-element dimensions.
        results.append(tensor.reshape(-1).view(tensor.shape).contiguous())
        if tensor.dtype != dtype:
            sources.append(results[-1])
            results[-1] = torch.empty_like(results[-1], dtype=dtype)
            targets.append(results[-1])
    if targets:
        torch._foreach_copy_(targets, sources)
    return results


class _Within(nn.Module):
    """Keeps `functional_call`'s weights in place for a backward pass, which may recompute."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = module

    def forward(self, action: Callable[[], Any]) -> Any:
        return action()


class _Replay(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, recording: _Recording, draws: HostDraws, *parameters: Tensor
    ) -> Tensor:
        ctx.recording, ctx.draws, ctx.others = recording, draws, 2 + len(parameters)
        recording.replay(FORWARD)
        return recording.results.output[:, : x.shape[1]].clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        recording, frames = ctx.recording, grad.shape[1]
        recording.grad_output[:, :frames] = grad
        recording.grad_output[:, frames:].zero_()
        recording.replay(BACKWARD, *ctx.draws.firing)
        report_metrics(ctx.draws, recording.results.metrics.clone())
        return recording.results.grad_x[:, :frames].clone(), *[None] * ctx.others
