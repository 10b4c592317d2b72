"""Recording a run of GPU work as a chain of CUDA graphs, some of which a replay may leave out."""

import gc
import math
import warnings
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager, suppress

import torch
from torch import Tensor

Piece = tuple[Hashable, Callable[[], None]]  # a label, and what replays the piece
HEADROOM = 1.25


def release_memory() -> None:
    gc.collect()
    torch.cuda.empty_cache()


class Recorder:
    """All recordings share their working memory, so only one may be under way at a time."""

    def __init__(self, device: torch.device) -> None:
        self._stream, self._pool = torch.cuda.Stream(device), torch.cuda.MemPool()

    @contextmanager
    def _own_stream(self) -> Iterator[None]:
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            yield
        torch.cuda.current_stream().wait_stream(self._stream)

    @contextmanager
    def trial(self) -> Iterator[None]:
        """Work within it runs in the recordings' memory, where a replay may overwrite it."""
        release_memory()  # the allocator does not do so itself while it fills a pool
        with self._own_stream(), torch.cuda.use_mem_pool(self._pool):
            yield

    @contextmanager
    def recording(self, label: Hashable) -> Iterator[list[Piece]]:
        """Nothing runs within it. A piece ends at each `cut`."""
        self._pieces: list[Piece] = []
        with self._own_stream():
            self._begin(label)
            try:
                yield self._pieces
            except BaseException:
                with suppress(RuntimeError):  # a broken recording must not hide its cause
                    self._end()
                raise
            self._end()

    def cut(self, label: Hashable) -> None:
        self._end()
        self._begin(label)

    def _begin(self, label: Hashable) -> None:
        self._label, self._graph = label, torch.cuda.CUDAGraph()
        # The loader's and NCCL's threads go on calling CUDA meanwhile.
        self._graph.capture_begin(self._pool.id, capture_error_mode="thread_local")  # type: ignore[arg-type]

    def _end(self) -> None:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            self._graph.capture_end()
        if not any("Graph is empty" in str(warning.message) for warning in caught):
            self._pieces.append((self._label, self._graph.replay))


class Buffers:
    """Fixed places for the inputs and outputs of recordings. Those of one name share memory."""

    def __init__(self) -> None:
        self._memory: dict[Hashable, Tensor] = {}

    def like(self, name: Hashable, tensor: Tensor) -> Tensor:
        key, size = (name, tensor.dtype), tensor.numel()
        if key not in self._memory or len(self._memory[key]) < size:
            self._memory[key] = tensor.new_empty(math.ceil(size * HEADROOM))
        return self._memory[key][:size].view(tensor.shape)
