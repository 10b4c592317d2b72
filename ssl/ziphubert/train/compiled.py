"""`--compile`: the Zipformer's layers, which make nearly all of a step's operator calls.

Compiling a layer at a time lets one compilation serve a whole stack, and lets DDP share a layer's
gradients while the layers below it still compute theirs. The front end is a few dozen large
products that reuse their memory in ways that the compiler would undo.
"""

from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from ziphubert.data.batching import COMPILED_SHAPES
from ziphubert.errors import UserError
from ziphubert.model.draws import Draws, HostDraws
from ziphubert.model.tensor_draws import Layout, TensorDraws, run_layer
from ziphubert.train.task import Batch, Shape

BACKEND: str | Callable[..., Any] = "inductor"
MAX_GRAPHS = 256  # torch's limit of 8 is for one function, and ours has one per stack and shape


def compile_whole(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """As one graph, for fixed sizes."""
    compiled = torch.compile(function, backend=BACKEND, fullgraph=True, dynamic=False)

    def run(*arguments: Any) -> Tensor:
        try:
            # Under DDP torch would cut a large layer's graph at the gradient buckets.
            with torch._dynamo.config.patch(recompile_limit=MAX_GRAPHS, optimize_ddp=False):
                return compiled(*arguments)
        except torch._dynamo.exc.ShortenTraceback as error:  # the base of the backend's failures
            cause = " ".join(str(error).splitlines()[:2])
            raise UserError(
                f"torch could not compile the model ({cause}). It needs a C++ compiler, and "
                "Triton on a GPU. --compile 0 trains without; within an epoch, keep its "
                f"--batch-shapes ({COMPILED_SHAPES} by default)"
            ) from error

    return run


class CompiledLayers:
    """A graph for each stack and each of `shapes`. Any other batch runs eagerly.

    Symbolic sizes would not do: Inductor pins the number of frames in the backward pass, and then
    compiles again for every length.
    """

    def __init__(self, model: nn.Module, shapes: Collection[Shape]) -> None:
        self.layout, self.shapes = Layout(model), shapes
        self._run = compile_whole(run_layer)

    @contextmanager
    def drawing(self, batch: Batch, host: HostDraws) -> Iterator[Draws]:
        """Draws that lead through the compiled layers, for a forward and a backward pass."""
        if batch.tensors["mask"].shape not in self.shapes:
            yield host
            return
        draws = TensorDraws(host, self.layout, self._run)
        yield draws
        draws.report()
