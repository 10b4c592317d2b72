"""Time our training step beside icefall's, each in a process of its own, taking turns.

python -m benchmarks.against_icefall --icefall CHECKOUT --use-bf16 0

Whatever ours is set to, icefall runs as it ships: with the waveform front end, in float32 on a CPU
and in float16 on a GPU.
"""

import multiprocessing
import os
import statistics
import sys
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from dataclasses import MISSING, dataclass
from pathlib import Path
from typing import Any

from ziphubert.cli.arguments import parse
from ziphubert.cli.main import tune_allocator
from ziphubert.errors import UserError, require
from ziphubert.model.config import FrontEndConfig
from ziphubert.settings import build, flatten, read_preset, section, setting
from ziphubert.train.config import BenchConfig

OURS, SHIPPED, TUNED = "ziphubert", "icefall", "icefall with our allocator settings"
_workload: Any = None  # of this worker process


@dataclass(frozen=True)
class Settings:
    icefall: Path = setting(MISSING, "an existing checkout of icefall")
    equal_allocator: bool = setting(True, "also time icefall with our allocator settings")
    bench: BenchConfig = section(BenchConfig)


def _start(contender: str, settings: Settings) -> None:
    global _workload
    if contender == SHIPPED:
        os.environ.pop("THP_MEM_ALLOC_ENABLE", None)
    else:
        tune_allocator()
    from benchmarks.icefall_peer import IcefallWorkload
    from ziphubert.train.bench import Workload
    from ziphubert.train.ranks import local_device

    bench = settings.bench
    if contender == OURS:
        _workload = Workload(bench)
        return
    values = flatten(bench) | {"use_bf16": False, "use_fp16": local_device().type == "cuda"}
    if bench.model.front_end.is_mel:
        waveform = build(FrontEndConfig, read_preset(bench.preset.removesuffix("-mel")))
        values |= flatten(waveform)
    _workload = IcefallWorkload(build(BenchConfig, values), settings.icefall)


def _step() -> tuple[float, float]:
    from ziphubert.train.bench import timed

    _workload.next_batch()
    seconds = timed(_workload.forward_backward, _workload.device)
    update_seconds = timed(_workload.update, _workload.device)
    _workload.adapt()
    return seconds, update_seconds


def _memory() -> tuple[int, int]:
    from ziphubert.train.bench import Workload, peak_memory, saved_bytes

    peak = peak_memory(_workload.device)
    if isinstance(_workload, Workload):
        _workload.drop_recordings()
    return saved_bytes(_workload.forward_backward, _workload.parameters), peak


def compare(settings: Settings) -> dict[str, list[float]]:
    """Median seconds of forward plus backward and of the update; saved and peak bytes."""
    names = [OURS, SHIPPED, *[TUNED] * settings.equal_allocator]
    steps: dict[str, list[tuple[float, float]]] = {name: [] for name in names}
    with ExitStack() as stack:
        spawn = multiprocessing.get_context("spawn")
        workers = {name: stack.enter_context(ProcessPoolExecutor(1, spawn)) for name in steps}
        for name, worker in workers.items():
            worker.submit(_start, name, settings).result()
        for turn in range(settings.bench.warmup + settings.bench.repeats):
            for name, worker in workers.items():
                seconds = worker.submit(_step).result()
                print(f"{name}: {seconds[0]:.3f} s + {seconds[1]:.3f} s", file=sys.stderr)
                if turn >= settings.bench.warmup:
                    steps[name].append(seconds)
        return {
            name: [
                *map(statistics.median, zip(*steps[name], strict=True)),
                *worker.submit(_memory).result(),
            ]
            for name, worker in workers.items()
        }


def main() -> None:
    settings = parse(Settings, sys.argv[1:], prog="against_icefall", description=__doc__)
    require((settings.icefall / "egs").is_dir(), f"{settings.icefall} is not a checkout of icefall")
    results = compare(settings)
    print("| | Forward + backward | Update | Saved activations | Peak memory |\n|-|-|-|-|-|")
    for name, (seconds, update, saved, peak) in results.items():
        print(
            f"| {name} | {seconds:.3g} s | {update:.3g} s | {saved / 1e6:,.0f} MB "
            f"| {peak / 1e6:,.0f} MB |"
        )
    for name in list(results)[1:]:
        seconds, update, saved, peak = (
            theirs / ours for ours, theirs in zip(results[OURS], results[name], strict=True)
        )
        print(
            f"| ziphubert against {name} | {seconds:.2f} × | {update:.2f} × | {1 / saved:.0%} "
            f"| {1 / peak:.0%} |"
        )


if __name__ == "__main__":
    try:
        main()
    except UserError as error:
        sys.exit(f"error: {error}")
