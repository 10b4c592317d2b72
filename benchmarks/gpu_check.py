"""The GPU tests, the benchmark and a profile of `base`, on the GPU of this machine.

python -m benchmarks.gpu_check [--parts tests,bench,profile] [--icefall CHECKOUT]

It needs no installation, data or network: only torch, numpy, safetensors, tqdm, pytest and
hypothesis. Each of the three parts is meant to fit into ten minutes.
"""

import argparse
import os
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path

ROOT = Path(__file__).parent.parent
# Other files of the suite import audio libraries.
TESTS = [f"tests/model/test_{name}.py" for name in ("vectors", "fast_paths", "compiling")]
TESTS += ["tests/train/test_optimiser_vectors.py", "tests/train/test_recorded.py", "tests/gpu"]
PARTS = "tests,bench,profile"


def python(arguments: list[str]) -> bool:
    print("\n$ python", *arguments, flush=True)
    env, start = os.environ | {"PYTHONPATH": str(ROOT / "ssl")}, time.monotonic()
    status = subprocess.run([sys.executable, *arguments], cwd=ROOT, env=env).returncode
    print(f"{time.monotonic() - start:.0f} s in all", flush=True)
    return status == 0


def commands(parts: list[str], icefall: Path | None, *, on_cpu: bool) -> Iterator[list[str]]:
    # 600 s and 300 s. The profile finds the first one's compilation in torch's cache.
    sizes = [["--seconds=12.5", f"--rows={rows}"] for rows in (48, 24)]
    if on_cpu:
        sizes = [["--preset=tiny", "--rows=2", "--seconds=2"]]
    if "tests" in parts:
        yield ["-m", "pytest", "-q", "-m", "gpu", *["--without-gpu"] * on_cpu, *TESTS]
    if "bench" in parts:
        bench = ["ziphubert", "bench"]
        if icefall:
            bench = ["benchmarks.against_icefall", f"--icefall={icefall}", "--equal-allocator=0"]
        for size in sizes:
            for compiled in (0, 1):
                yield ["-m", *bench, *size, f"--compile={compiled}", "--warmup=3", "--repeats=10"]
    if "profile" in parts:
        yield ["-m", "benchmarks.operator_calls", *sizes[0], "--compile=1"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", default=PARTS, help=f"some of {PARTS}")
    parser.add_argument("--icefall", type=Path, help="a checkout of icefall to time beside ours")
    parser.add_argument("--cpu", action="store_true", help="rehearse without a GPU")
    given = parser.parse_args()
    if unknown := set(parts := given.parts.split(",")) - set(PARTS.split(",")):
        parser.error(f"--parts has {', '.join(sorted(unknown))}; choose from {PARTS}")
    if not given.cpu and not python(["-c", "import torch; exit(not torch.cuda.is_available())"]):
        sys.exit("error: torch sees no GPU; --cpu rehearses this command without one")
    icefall = given.icefall and given.icefall.resolve()
    results = {" ".join(c[1:]): python(c) for c in commands(parts, icefall, on_cpu=given.cpu)}
    print(*(f"{'passed' if ok else 'FAILED'}: {name}" for name, ok in results.items()), sep="\n")
    sys.exit(not all(results.values()))


if __name__ == "__main__":
    main()
