"""The `ziphubert` command."""

import ctypes
import importlib
import io
import logging
import os
import platform
import sys
from collections.abc import Sequence

from ziphubert.cli.arguments import parse
from ziphubert.cli.ending import skipping_finalisation
from ziphubert.errors import UserError, require
from ziphubert.train.signals import exit_with_parent

M_TRIM_THRESHOLD, M_MMAP_MAX = -1, -4  # from glibc's malloc.h
COMMANDS = {
    "prepare": "turn a folder of recordings into manifests",
    "label": "cluster frames into pretraining labels",
    "pretrain": "pretrain a Zipformer HuBERT",
    "finetune": "train a recogniser on transcribed speech",
    "decode": "score a recogniser on dev and test sets",
    "transcribe": "turn recordings into text or subtitles",
    "embed": "write a model's features for recordings",
    "export": "write a model as safetensors, ONNX or an icefall checkpoint",
    "report": "plot one run, or compare several",
    "replay": "explain a step that was not finite",
    "bench": "measure training speed and memory",
    "doctor": "check the installation",
}


@skipping_finalisation()
def main(argv: Sequence[str] | None = None) -> None:
    command, *arguments = (sys.argv[1:] if argv is None else argv) or ["--help"]
    if command in ("-h", "--help"):
        print("usage: ziphubert COMMAND [--help]\n")
        print("\n".join(f"  {name:<12}{summary}" for name, summary in COMMANDS.items()))
        return
    tune_allocator()
    if "TORCHELASTIC_RUN_ID" in os.environ:  # torchrun's ranks would outlive its SIGKILL
        exit_with_parent()
    if isinstance(sys.stdout, io.TextIOWrapper) and sys.stdout.errors == "strict":
        sys.stdout.reconfigure(errors="backslashreplace")  # for names that its encoding lacks
    logging.basicConfig(level=logging.INFO, format="%(message)s")
    try:
        require(command in COMMANDS, f"no such command; choose from {', '.join(COMMANDS)}")
        module = importlib.import_module(f"ziphubert.cli.{command}")
        prog = f"ziphubert {command}"
        module.run(parse(module.Settings, arguments, prog=prog, description=module.__doc__))
    except (UserError, OSError) as error:
        sys.exit(f"ziphubert {command}: error: {error}")
    except KeyboardInterrupt:
        sys.exit(130)


def tune_allocator() -> None:
    """Avoid page faults, which otherwise dominate elementwise work on a CPU.

    Large tensors get huge pages, and their memory is kept for the next step instead of being
    returned to the system. torch reads its variable once, so this must precede any allocation.
    """
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(M_MMAP_MAX, 0)
        mallopt(M_TRIM_THRESHOLD, -1)  # never
