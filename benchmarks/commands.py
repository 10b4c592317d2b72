"""Time everything that users call, on a small and a large input, each beside a baseline.

python -m benchmarks.commands --librispeech FOLDER --recogniser MODEL
"""

import importlib.util
import json
import math
import random
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from dataclasses import MISSING, dataclass
from pathlib import Path
from typing import Literal, NamedTuple, get_args

import soundfile

from ziphubert.cli.arguments import parse
from ziphubert.inference.search_config import METHODS
from ziphubert.settings import setting

Part = Literal["start", "data", "inference", "export", "training"]
ROWS, SECONDS = 8, 8  # of a training batch, as in `bench`
TRAINING_MINUTES = 90  # so that no epoch ends, with its validation, among the timed steps
API = "import sys, pathlib, ziphubert; model = ziphubert.load(sys.argv[1]); "
FILES = "sorted(pathlib.Path(sys.argv[2]).iterdir())"


@dataclass(frozen=True)
class Settings:
    librispeech: Path = setting(MISSING, "a folder in LibriSpeech's layout")
    recogniser: Path = setting(MISSING, "a trained model with both heads")
    minutes: tuple[float, ...] = setting((1.0, 20.0), "sizes of the inputs", above=0)
    parts: tuple[Part, ...] = setting(get_args(Part), "what to time")
    presets: tuple[str, ...] = setting(("small", "base"), "models to train")
    rounds: int = setting(3, "turns of `bench` and of `pretrain`; the medians are reported", low=1)


class Row(NamedTuple):
    command: str
    input: str
    seconds: float
    baseline: str
    baseline_seconds: float


class Corpus(NamedTuple):
    name: str
    folder: Path  # with audio/, text.tsv and words.arpa


def python(*arguments: object) -> tuple[float, str]:
    """The seconds that a process takes, start-up included, and what it prints."""
    start = time.perf_counter()
    done = subprocess.run([sys.executable, *map(str, arguments)], capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"{' '.join(done.args)}\n{done.stderr}")
    return time.perf_counter() - start, done.stdout


def ours(*arguments: object) -> float:
    return python("-m", "ziphubert", *arguments)[0]


def baseline(*arguments: object) -> float:
    return python("-m", "benchmarks.baselines", *arguments)[0]


def make_corpus(librispeech: Path, minutes: float, folder: Path) -> Corpus:
    """A seeded choice of utterances, their texts, and a unigram model of their words."""
    utterances = [
        (texts.parent, line)
        for texts in sorted(librispeech.resolve().rglob("*.trans.txt"))
        for line in texts.read_text().splitlines()
    ]
    random.Random(1).shuffle(utterances)
    (folder / "audio").mkdir(parents=True)
    seconds, table, words = 0.0, ["path\ttext"], Counter[str]()
    while seconds < 60 * minutes:
        parent, line = utterances.pop()
        name, text = line.split(" ", 1)
        (path,) = parent.glob(f"{name}.*")
        (folder / "audio" / path.name).symlink_to(path)
        seconds += soundfile.info(path).duration
        table.append(f"{path.name}\t{text}")
        words.update([*text.lower().split(), "</s>"])
    (folder / "text.tsv").write_text("\n".join(table))
    grams = [f"{math.log10(count / words.total()):.4f} {word}" for word, count in words.items()]
    arpa = ["\\data\\", f"ngram 1={len(grams) + 1}", "", "\\1-grams:", "-99 <s>", *grams]
    (folder / "words.arpa").write_text("\n".join([*arpa, "", "\\end\\", ""]))
    return Corpus(f"{minutes:g} min", folder)


def start_rows(model: Path) -> Iterator[Row]:
    slowest = max(ours(*words, "--help") for words in ([], ["pretrain"], ["transcribe"]))
    yield Row("`--help`", "", slowest, "starting Python", baseline("python"))
    yield Row(
        "`ziphubert.load`", "", python("-c", API, model)[0], "`import torch`", baseline("torch")
    )


def data_rows(corpus: Corpus) -> Iterator[Row]:
    audio, data = corpus.folder / "audio", ["--manifest-dir", corpus.folder / "manifests"]
    seconds = ours("prepare", audio, *data, "--transcripts", corpus.folder / "text.tsv")
    yield Row("`prepare`", corpus.name, seconds, "reading the audio", baseline("read", audio))
    yield Row(
        "`label`", corpus.name, ours("label", *data), "lhotse's MFCCs", baseline("mfcc", audio)
    )


def inference_rows(corpus: Corpus, model: Path) -> Iterator[Row]:
    folder, audio = corpus.folder, corpus.folder / "audio"
    encoder = "the encoder alone", baseline("encode", audio, model)
    (folder / "scored").mkdir()
    for split, name in {"train": "test", "dev": "dev"}.items():  # so that all of it is decoded
        (folder / f"scored/{name}.jsonl.gz").symlink_to(folder / f"manifests/{split}.jsonl.gz")
    decode = ["decode", "--exp-dir", model, "--manifest-dir", folder / "scored"]
    for method in METHODS:
        if method != "fast_beam_search" or importlib.util.find_spec("k2"):
            flags = ["--decoding-method", method, "--res-dir", folder / "results"]
            flags += ["--arpa", folder / "words.arpa"] if "arpa" in METHODS[method] else []
            yield Row(f"`decode`, {method}", corpus.name, ours(*decode, *flags), *encoder)
    timed = {
        "`transcribe`": ours("transcribe", model, audio),
        "`.transcribe`": python("-c", f"{API}model.transcribe({FILES})", model, audio)[0],
        "`embed`": ours("embed", model, audio, "--out", folder / "features"),
        "`.embed`": python("-c", f"{API}[model.embed(f) for f in {FILES}]", model, audio)[0],
    }
    yield from (Row(name, corpus.name, seconds, *encoder) for name, seconds in timed.items())


def export_rows(name: str, model: Path, work: Path) -> Iterator[Row]:
    copy = "copying the weights", baseline("copy", model, work / "copy.safetensors")
    for format in ("safetensors", "onnx"):
        seconds = ours("export", model, "--out", work / f"{name}-{format}", "--format", format)
        yield Row(f"`export`, {format}", name, seconds, *copy)


def bench_seconds(preset: str) -> float:
    report = json.loads(python("-m", "ziphubert", "bench", "--preset", preset, "--json", 1)[1])
    return ROWS * SECONDS / report["audio_seconds_per_second"]


def training_seconds(command: str, corpus: Corpus, exp: Path, *flags: object) -> float:
    """Per batch of `bench`'s size, at the median throughput that a new run logs after step 3."""
    shutil.rmtree(exp, ignore_errors=True)
    shared = ["--manifest-dir", corpus.folder / "manifests", "--max-duration", ROWS * SECONDS]
    shared += ["--accum-grad", 1, "--max-steps", 12, "--log-interval", 3, "--sanity-check", 0]
    ours(command, *shared, *flags, "--exp-dir", exp)
    lines = map(json.loads, (exp / "metrics.jsonl").read_text().splitlines())
    rates = [line["throughput"] for line in lines if line["split"] == "train" and line["step"] > 3]
    return ROWS * SECONDS / statistics.median(rates)


def training_rows(corpus: Corpus, preset: str, work: Path, rounds: int) -> Iterator[Row]:
    """`bench` and `pretrain` take turns: a machine's speed drifts by more than they differ."""
    pretrained, size = work / f"{preset}-pretrain", f"{ROWS * SECONDS} s, `{preset}`"
    crops = [f"--{end}-size={SECONDS * 16000}" for end in ("min-keep", "max-sample")]
    turns = []
    for _ in range(rounds):
        seconds = training_seconds("pretrain", corpus, pretrained, "--preset", preset, *crops)
        turns.append((seconds, bench_seconds(preset)))
        print(f"{preset}: {turns[-1][0]:.2f} s against {turns[-1][1]:.2f} s", file=sys.stderr)
    seconds, bench = map(statistics.median, zip(*turns, strict=True))
    yield Row("`pretrain`", size, seconds, "`bench`", bench)
    flags = ["--pretrained-dir", pretrained, "--freeze-encoder-steps", 0]
    seconds = training_seconds("finetune", corpus, work / f"{preset}-finetune", *flags)
    yield Row("`finetune`", size, seconds, "`bench`", bench)


def rows(settings: Settings, work: Path) -> Iterator[Row]:
    parts, model = settings.parts, settings.recogniser
    corpora = [make_corpus(settings.librispeech, n, work / f"{n:g}") for n in settings.minutes]
    yield from start_rows(model) if "start" in parts else ()
    for corpus in corpora if {"data", "inference"} & set(parts) else ():
        prepared = list(data_rows(corpus))  # the other parts need the manifests
        yield from prepared if "data" in parts else ()
        yield from inference_rows(corpus, model) if "inference" in parts else ()
    if "training" in parts:
        corpus = make_corpus(settings.librispeech, TRAINING_MINUTES, work / "training")
        list(data_rows(corpus))
        for preset in settings.presets:
            yield from training_rows(corpus, preset, work, settings.rounds)
    if "export" in parts:
        yield from export_rows("the recogniser", model, work)
        if (largest := work / f"{settings.presets[-1]}-pretrain").exists():
            yield from export_rows(f"`{settings.presets[-1]}`", largest, work)


def main() -> None:
    settings = parse(Settings, sys.argv[1:], prog="commands", description=__doc__)
    print("| Command | Input | Time | Baseline | Its time | Ratio |\n|-|-|-|-|-|-|")
    with tempfile.TemporaryDirectory() as work:
        for row in rows(settings, Path(work)):
            print(
                f"| {row.command} | {row.input} | {row.seconds:.2f} s | {row.baseline} "
                f"| {row.baseline_seconds:.2f} s | {row.seconds / row.baseline_seconds:.2f} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
