"""Keeping a bad step in a file, and running it again to find where it went wrong."""

import math
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ziphubert.train import archive
from ziphubert.train.models import StoredModel
from ziphubert.train.precision import dtype_name
from ziphubert.train.probes import Kind, observing, peak
from ziphubert.train.ranks import Ranks, local_device
from ziphubert.train.status import Status, StepInput
from ziphubert.train.step import Stepper
from ziphubert.train.task import Batch

SHOWN_PEAKS = 8
LOUD = 100.0  # audio belongs in [−1, 1], and stays far below this even when normalised


def write_dump(
    path: Path, run: dict[str, Any], stepper: Stepper, input: StepInput, status: Status | None
) -> None:
    """`status` is None for a step that raised."""
    optimizer, scale = stepper.optimizer, float(stepper.loss_scale.scale)
    weights = optimizer.weights
    if status is not None:
        scale = status.loss_scale or 1.0
        if optimizer.updates > status.updates:  # the status came a step late
            weights = weights.cpu() - optimizer.delta.cpu()
    content = {
        "model": optimizer.unpack(weights),
        "input": asdict(input),
        "rank": stepper.ranks.rank,
        "precision": dtype_name(stepper.dtype),
        "loss_scale": scale,
    }
    archive.save(path, "dump", run | content)


@dataclass
class Trace:
    """The peaks of one micro-batch in the order computed, up to the first that is not finite."""

    batch: Batch
    peaks: list[tuple[str, Kind, float]] = field(default_factory=list)

    def __call__(self, name: str, kind: Kind, tensor: Tensor) -> None:
        if not self.failed:
            self.peaks.append((name, kind, float(peak(tensor))))

    @property
    def failed(self) -> bool:
        return bool(self.peaks) and not math.isfinite(self.peaks[-1][2])

    @property
    def culprit(self) -> str:
        name, kind, _ = self.peaks[-1]
        return f"the {kind} of {name}"


def first_failure(stepper: Stepper, input: StepInput) -> Trace | None:
    """Run the step's micro-batches with the draws they had, on this rank alone."""
    stepper.regularisers.load_state_dict({"idle": input.idle_whitens})
    for batch in input.batches:
        trace = Trace(batch)
        with observing(stepper.model, trace):
            stepper.backward(batch, stepper.draw_in(input, batch), eager=True)
        stepper.optimizer.zero_grad()
        if trace.failed:
            return trace
    return None


def replay(path: Path) -> str:
    """A report on a dump, ending in what to do."""
    dump = archive.load(path, "dump", verify=True)
    input = StepInput(**dump["input"])
    input = replace(input, batches=[Batch(**batch) for batch in dump["input"]["batches"]])
    stepper = Stepper(
        StoredModel.of(dump).build(), Ranks(local_device()), getattr(torch, dump["precision"])
    )
    stepper.loss_scale.scale.fill_(dump["loss_scale"])
    heading = f"Step {input.step} of epoch {input.epoch}, rank {dump['rank']}, {dump['precision']}"
    trace = first_failure(stepper, input)
    if trace is None:
        return (
            f"{heading}: every output and gradient is finite here.\nWhat to do: replay on the kind "
            "of device that trained. If it is clean there too, the fault did not come from the "
            "weights or the audio: if such steps recur on one machine, test its hardware."
        )

    clean_in_float32 = False
    if stepper.dtype != torch.float32:
        stepper.dtype = torch.float32
        stepper.loss_scale.scale.fill_(1.0)
        clean_in_float32 = first_failure(stepper, input) is None
    waves = trace.batch.tensors["wave"]
    peaks = {cut: float(peak(wave)) for cut, wave in zip(trace.batch.cut_ids, waves, strict=False)}
    return "\n".join(
        [
            f"{heading}: the first non-finite value is in {trace.culprit}.",
            f"Cuts: {', '.join(trace.batch.cut_ids)}",
            "Peaks that led there:",
            f"  {float(peak(waves)):>10.4g}  audio",
            *(f"  {v:>10.4g}  {kind} of {name}" for name, kind, v in trace.peaks[-SHOWN_PEAKS:]),
            f"In float32 the step is {'clean' if clean_in_float32 else 'not finite'}.",
            f"What to do: {_advice(stepper, peaks, clean_in_float32, dump['precision'])}",
        ]
    )


def _advice(
    stepper: Stepper, peaks: dict[str, float], clean_in_float32: bool, precision: str
) -> str:
    if loud := [cut for cut, value in peaks.items() if not value < LOUD]:
        return f"the audio of {', '.join(loud)} is far outside [-1, 1]. Rescale or remove it."
    if broken := [name for name, p in stepper.model.named_parameters() if not p.isfinite().all()]:
        return f"{broken[0]} was not finite before the step. Go back with --start-epoch."
    if clean_in_float32:
        wider = "--use-bf16 1, or in " if precision == "float16" else ""
        return f"{precision} overflows. Continue with {wider}float32 (--use-fp16 0 --use-bf16 0)."
    return "the weights have diverged. Go back with --start-epoch, and lower --base-lr."
