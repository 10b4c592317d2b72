"""One training step. It never waits for the device: skipping and scaling are decided there."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.nn.parallel import DistributedDataParallel

from ziphubert.model.draws import HostDraws
from ziphubert.model.fusion import fusing
from ziphubert.model.regularisers import Regularisers
from ziphubert.model.sites import GradientSite
from ziphubert.model.zipformer import Zipformer
from ziphubert.train.compiled import compile_fusable, compile_whole
from ziphubert.train.precision import LossScale, autocast
from ziphubert.train.probes import front_end_peaks
from ziphubert.train.ranks import Ranks
from ziphubert.train.recorded import RecordedZipformer
from ziphubert.train.scaled_adam import ScaledAdam
from ziphubert.train.status import PendingStatus, StepInput, reduce_together
from ziphubert.train.task import Batch, Sums

RECORDING_DEVICES = ("cuda",)


class Stepper:
    def __init__(self, model: nn.Module, ranks: Ranks, dtype: torch.dtype) -> None:
        self.model, self.ranks, self.dtype = model.to(ranks.device), ranks, dtype
        self.optimizer = ScaledAdam(model.named_parameters())
        self.regularisers = Regularisers(model)
        self.loss_scale = LossScale(ranks.device, enabled=dtype == torch.float16)
        self.after_micro_batch: Callable[[], None] = lambda: None
        self._own_rank = (torch.arange(ranks.world) == ranks.rank).to(ranks.device)
        self._own_gradients: list[Tensor] = []  # the sum of each DDP bucket, before it is shared
        self._compiled = False
        self.recorded: RecordedZipformer | None = None
        self._ddp = None
        if ranks.world > 1:
            self._ddp = DistributedDataParallel(model)
            self._ddp.register_comm_hook(None, self._check_and_share)

    def compile(self) -> None:
        """Fuse what is fusable and the optimiser's update, and on a GPU record the Zipformer."""
        self._compiled = True
        self.optimizer.compile(compile_whole)
        if self.ranks.device.type in RECORDING_DEVICES:
            (zipformer,) = (part for part in self.model.modules() if isinstance(part, Zipformer))
            self.recorded = RecordedZipformer(zipformer, self.regularisers, self.dtype)

    def _check_and_share(self, _: Any, bucket: dist.GradBucket) -> torch.futures.Future[Tensor]:
        self._own_gradients.append(bucket.buffer().sum())
        return allreduce_hook(None, bucket)  # type: ignore[arg-type]

    def draw(self, batch: Batch, batch_count: float, micro_batches: int) -> HostDraws:
        factor = self.loss_scale.scale * (bool(batch.cut_ids) / micro_batches)
        return self.regularisers.draw(batch.seed, batch_count, len(batch.tensors["wave"]), factor)

    def draw_in(self, input: StepInput, batch: Batch) -> HostDraws:
        """The draws of one of a step's micro-batches."""
        draws = self.draw(batch, input.batch_count, len(input.batches))
        draws.steps_done = input.step - 1
        return draws

    def backward(
        self, batch: Batch, draws: HostDraws, *, share: bool = False, eager: bool = False
    ) -> dict[str, Tensor]:
        """Add a micro-batch to the gradients; with `share`, average them over the ranks.

        Hooks on the modules of a layer need `eager`.
        """
        recorded = None if eager else self.recorded
        draws.zipformer = recorded and partial(recorded, notify=share and self._ddp is not None)
        with ExitStack() as stack:
            if self._compiled and not eager:
                stack.enter_context(fusing(compile_fusable))
            if self._ddp is not None and not share:
                stack.enter_context(self._ddp.no_sync())
            with autocast(self.ranks.device, self.dtype):
                loss, sums = (self._ddp or self.model)(batch.on(self.ranks.device), draws)
            (loss * draws.loss_factor).backward()
        self.after_micro_batch()
        return sums if batch.cut_ids else {name: torch.zeros_like(v) for name, v in sums.items()}

    def step(
        self, input: StepInput, stop_signal: Callable[[], int] = int, save_due: bool = False
    ) -> PendingStatus:
        """`stop_signal` is asked as late as possible; it and `save_due` reach all ranks."""
        with ExitStack() as stack:
            peaks = stack.enter_context(front_end_peaks(self.model)) if input.logged else {}
            sums, whitening = self._accumulate(input)
        flags = self._own_flags(input.batches, sums["loss"], stop_signal(), save_due)
        shared = reduce_together(sums | flags, self.ranks.add)
        sums, flags = ({name: shared[name] for name in group} for group in (sums, flags))

        scale = self.loss_scale.scale
        allowed = ~flags["bad_losses"].any() & (flags["seconds"] > 0)
        applied, flags["grad_norm"], _ = self.optimizer.step(input.lr, scale, allowed)
        flags["applied"], flags["updates"] = applied, self.optimizer.updates
        flags["backed_off"] = self.loss_scale.update(input.step, applied, allowed & ~applied)
        flags["whitening"] = self.regularisers.stack_metrics(whitening)
        if self.loss_scale.enabled:
            flags["loss_scale"] = scale
        if peaks:
            flags["peaks"] = torch.stack(list(peaks.values()))
        return PendingStatus(input, sums, flags)

    def _accumulate(self, input: StepInput) -> tuple[dict[str, Tensor], dict[GradientSite, Tensor]]:
        self._own_gradients.clear()
        sums: dict[str, Tensor] = {}
        whitening: dict[GradientSite, Tensor] = {}
        for number, batch in enumerate(input.batches, 1):
            draws = self.draw_in(input, batch)
            more = self.backward(batch, draws, share=number == len(input.batches))
            sums = {name: sums[name] + value for name, value in more.items()} if sums else more
            whitening |= draws.metrics if batch.cut_ids else {}
        return sums, whitening

    def _own_flags(
        self, batches: list[Batch], loss: Tensor, stop_signal: int, save_due: bool
    ) -> dict[str, Tensor]:
        known = {
            "seconds": sum(batch.seconds for batch in batches),
            "left_out": sum(len(batch.left_out) for batch in batches),
            "save_due": save_due,
        }
        flags = {
            name: loss.new_full((), value, dtype=torch.float64) for name, value in known.items()
        }
        own_gradient = sum(self._own_gradients, torch.zeros_like(loss))
        return flags | {
            "stop_signals": self._own_rank * stop_signal,
            "bad_losses": self._own_rank & ~loss.isfinite(),
            "bad_gradients": self._own_rank & ~own_gradient.isfinite(),
        }

    def rehearse(self, batch: Batch) -> None:
        """Run a batch with every regulariser firing, and change nothing.

        It also makes DDP lay out its buckets for good. They fix the order in which ranks are
        added, which must be the same in the first step after a resumption as in an unbroken run.
        """
        draws = self.draw(batch, 0.0, 1)
        draws.firing = set(self.regularisers.gates)
        self.backward(batch, draws, share=True)
        self.optimizer.zero_grad()

    @torch.no_grad()
    def evaluate(self, batch: Batch) -> Sums:
        self.model.eval()
        with autocast(self.ranks.device, self.dtype):
            _, sums = self.model(batch.on(self.ranks.device))
        self.model.train()
        return {name: value.double().cpu().numpy() for name, value in sums.items()}
