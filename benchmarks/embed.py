"""Time `ziphubert embed` beside icefall's feature extraction: the same files and weights.

python -m benchmarks.embed --icefall CHECKOUT [--audio FOLDER]
"""

import functools
import multiprocessing
import os
import statistics
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from dataclasses import MISSING, dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import soundfile

from ziphubert.cli.arguments import parse
from ziphubert.cli.main import tune_allocator
from ziphubert.data.audio import SAMPLE_RATE
from ziphubert.data.folders import find_audio
from ziphubert.errors import UserError, require
from ziphubert.settings import build, flatten, read_preset, setting
from ziphubert.train.config import BenchConfig

OURS, SHIPPED, TUNED = "ziphubert", "icefall", "icefall with our allocator settings"
HALF = "ziphubert in bfloat16"
MAX_SECONDS = 30  # icefall sees a longer file whole, which is another computation
TOLERANCE = 1e-3


@dataclass(frozen=True)
class Settings:
    icefall: Path = setting(MISSING, "an existing checkout of icefall")
    audio: Path | None = setting(None, "folder of 16 kHz mono files (default: noise of 2 to 16 s)")
    seconds: float = setting(150.0, "audio to take from it, in a seeded order", above=0)
    repeats: int = setting(3, "timed turns; the median is reported", low=1)
    use_bf16: bool = setting(False, "also time ours in bfloat16")
    cpu_time: bool = setting(False, "count CPU seconds, for a machine that is busy")


def _config() -> BenchConfig:
    return build(BenchConfig, read_preset("base") | {"use_bf16": False})


def _choose_files(settings: Settings, folder: Path) -> dict[Path, float]:
    """Each with its seconds."""
    rng, chosen = np.random.default_rng(0), dict[Path, float]()
    files = find_audio([settings.audio]) if settings.audio else []
    order = iter(rng.permutation(len(files)))
    while sum(chosen.values()) < settings.seconds:
        if settings.audio is None:
            path = folder / f"noise-{len(chosen)}.flac"
            samples = round(rng.uniform(2, 16) * SAMPLE_RATE)
            soundfile.write(path, rng.normal(0, 0.1, samples), SAMPLE_RATE)
        else:
            number = next(order, None)
            require(number is not None, f"{settings.audio}: has too little usable audio")
            path = files[number or 0]
        info = soundfile.info(path)
        if (info.samplerate, info.channels) == (SAMPLE_RATE, 1) and 1 < info.duration < MAX_SECONDS:
            chosen[path] = info.duration
    return dict(sorted(chosen.items()))


def _write_model(path: Path) -> None:
    from ziphubert.model.hubert import PretrainModel
    from ziphubert.train import archive
    from ziphubert.train.bench import CLASSES

    config = _config()
    config = replace(config, prediction=replace(config.prediction, num_classes=CLASSES))
    weights = PretrainModel(config.model, config.prediction).state_dict()
    content = {"task": "pretrain", "settings": flatten(config), "assets": {}, "model": weights}
    archive.save(path, "checkpoint", content)


def _set_allocator(contender: str) -> None:
    if contender == SHIPPED:
        os.environ.pop("THP_MEM_ALLOC_ENABLE", None)
    else:
        tune_allocator()


@functools.cache
def _icefall(checkout: Path, model: Path) -> Any:
    import torch

    from benchmarks.icefall_peer import IcefallWorkload

    peer = IcefallWorkload(_config(), checkout)
    # It has some tensors that it never uses; the comparison of the features checks the others.
    peer.model.eval().load_state_dict(torch.load(model)["model"], strict=False)
    return peer


def _turn(
    contender: str, settings: Settings, model: Path, files: list[Path], out: Path
) -> tuple[float, float]:
    """Seconds to turn the files into .npy files, and how many of them went to loading ours."""
    import torch

    import ziphubert
    from ziphubert.inference.embed_config import EmbedConfig
    from ziphubert.inference.embed_files import embed_files
    from ziphubert.inference.files import output_paths

    clock = time.process_time if settings.cpu_time else time.perf_counter
    started = clock()
    if contender in (OURS, HALF):
        ziphubert.load(model, None)
        loaded = clock()
        config = EmbedConfig(model=str(model), audio=tuple(files), out=out, overwrite=True)
        embed_files(replace(config, use_bf16=contender == HALF))
        return clock() - loaded, loaded - started

    peer = _icefall(settings.icefall, model)  # loaded in the warm-up
    # One file at a time: in icefall, padding changes the features.
    for path, output in output_paths(files, out, ".npy").items():
        wave = torch.from_numpy(soundfile.read(path, dtype="float32")[0])[None].to(peer.device)
        with torch.inference_mode():
            features, _ = peer.model.extract_features(wave, torch.zeros_like(wave).bool())
        output.parent.mkdir(parents=True, exist_ok=True)
        np.save(output, features[0].cpu().numpy())
    return clock() - started, 0.0


def compare(settings: Settings, folder: Path, files: list[Path]) -> dict[str, list[float]]:
    model = folder / "base.pt"
    names = [OURS, *[HALF] * settings.use_bf16, SHIPPED, TUNED]
    turns: dict[str, list[tuple[float, float]]] = {name: [] for name in names}
    with ExitStack() as stack:
        spawn = multiprocessing.get_context("spawn")
        workers = {
            name: stack.enter_context(ProcessPoolExecutor(1, spawn, _set_allocator, (name,)))
            for name in turns
        }
        workers[OURS].submit(_write_model, model).result()
        for turn in range(1 + settings.repeats):  # the first warms up, on one file
            for name, worker in workers.items():
                some, out = (files, folder / name) if turn else (files[:1], folder / "warm-up")
                turns[name].append(worker.submit(_turn, name, settings, model, some, out).result())
                print(f"{name}: {turns[name][-1][0]:.2f} s", file=sys.stderr)
    return {
        name: list(map(statistics.median, zip(*times[1:], strict=True)))
        for name, times in turns.items()
    }


def main() -> None:
    settings = parse(Settings, sys.argv[1:], prog="embed", description=__doc__)
    require((settings.icefall / "egs").is_dir(), f"{settings.icefall} is not a checkout of icefall")
    with tempfile.TemporaryDirectory() as name:
        files = _choose_files(settings, folder := Path(name))
        results = compare(settings, folder, list(files))
        features = {
            name: np.concatenate([np.load(path) for path in sorted((folder / name).rglob("*.npy"))])
            for name in results
        }
    difference = np.abs(features[OURS] - features[SHIPPED]).max()
    require(difference < TOLERANCE, f"the features differ from icefall's by {difference:.1e}")
    audio = sum(files.values())
    print(f"base, {len(files)} files, {audio:.0f} s; the features differ by {difference:.1e}")
    if settings.use_bf16:
        error = np.linalg.norm(features[HALF] - features[OURS]) / np.linalg.norm(features[OURS])
        print(f"bfloat16 changes them by {error:.1%} of their norm")
    rows = {name: seconds - loading for name, (seconds, loading) in results.items()}
    rows[f"{OURS}, with loading the model"] = results[OURS][0]
    print("\n| | Time | Audio seconds per second | Against icefall |\n|-|-|-|-|")
    for name, seconds in rows.items():
        speed = f"{audio / seconds:.1f} | {rows[SHIPPED] / seconds:.2f} ×"
        print(f"| {name} | {seconds:.2f} s | {speed} |")


if __name__ == "__main__":
    try:
        main()
    except UserError as error:
        sys.exit(f"error: {error}")
