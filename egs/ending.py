"""The last lines of a recipe: the score, a few transcriptions and what to run next."""

import ast
import json
import shlex
import shutil
import sys
from pathlib import Path

from egs.options import Options

SCORES = "last-decode.json"
_EXAMPLES = 3
_EXAMPLE_WORDS = 14


def show_results(
    model: Path, exported: Path | None, options: Options, *, scored: bool, little_text: bool
) -> None:
    if scored:
        _show_scores(model)
    else:
        print("\nNo held-out recording has a transcript, so there is no score.")
    steps = {f"{_program()} transcribe {shlex.quote(str(model))} FILE_OR_FOLDER": "any audio"}
    steps |= _embedding(model)
    if options.recipe != "custom":
        steps["./run.sh --recipe custom --audio FOLDER --transcripts FILE"] = "your own recordings"
    if little_text and not options.refine:
        steps["the same command with --refine 1"] = "learn more from the audio without text"
    _show_next("recogniser", model, exported, steps)


def show_pretrained(model: Path, exported: Path | None) -> None:
    print("\nThe training audio has no transcripts, so there is nothing to fine-tune or decode.")
    steps = _embedding(model) | {"the same command with --transcripts FILE": "a recogniser"}
    _show_next("pretrained model", model, exported, steps)


def _embedding(model: Path) -> dict[str, str]:
    command = f"{_program()} embed {shlex.quote(str(model))} FILE_OR_FOLDER --out FOLDER"
    return {command: "features as .npy files"}


def _show_next(kind: str, model: Path, exported: Path | None, steps: dict[str, str]) -> None:
    print(f"\nThe {kind} is {model}.")
    if exported:
        print(f"Its export is {exported}, whose README.md says how to use it elsewhere.")
    else:
        steps = steps | {"the same command without --stop-stage": "export it"}
    print("Next:")
    for command, purpose in steps.items():
        print(f"  {command}  # {purpose}")


def _show_scores(model: Path) -> None:
    scores = json.loads((model / SCORES).read_text())
    print()
    for name, score in scores["sets"].items():
        print(f"{name}: WER {score['wer']:.1f}%, CER {score['cer']:.1f}% ({score['words']} words)")
    files = (model / scores["method"]).glob(f"recogs-{next(iter(scores['sets']))}-*")
    if newest := max(files, key=lambda path: path.stat().st_mtime_ns, default=None):
        for said, heard in _examples(newest):
            print(f"\n  said   {' '.join(said)}\n  heard  {' '.join(heard)}")


def _examples(recogs: Path) -> list[tuple[list[str], list[str]]]:
    """Evenly spread over the cuts that fit a line, whatever their errors."""
    lines = recogs.read_text(encoding="utf-8").split("\n")
    said, heard = (
        [ast.literal_eval(line.rpartition(mark)[2]) for line in lines if mark in line]
        for mark in (":\tref=", ":\thyp=")
    )
    pairs = list(zip(said, heard, strict=True))
    pairs = [pair for pair in pairs if 3 <= len(pair[0]) <= _EXAMPLE_WORDS] or pairs
    return pairs[:: max(1, len(pairs) // _EXAMPLES)][:_EXAMPLES]


def _program() -> str:
    """run.sh's environment is not active in the shell that started it."""
    path = Path(shutil.which("ziphubert", path=Path(sys.executable).parent) or "ziphubert")
    return shlex.quote(str(path.relative_to(Path.cwd()) if Path.cwd() in path.parents else path))
