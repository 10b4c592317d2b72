"""Compiling the fusable functions and the optimiser's update with torch.compile.

They are small and take any size, so a few compilations serve all layers and all batches.
"""

from collections.abc import Callable
from contextlib import ExitStack
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental import _config as shape_config

from ziphubert.errors import UserError

BACKEND: str | Callable[..., Any] = "inductor"
_TRACING = {
    "recompile_limit": 64,  # torch's 8 are too few for all types and layouts
    "optimize_ddp": False,
    "specialize_int": True,
    "specialize_float": True,
    "force_parameter_static_shapes": False,
}


def compile_whole(function: Callable[..., Any], *, dynamic: bool = False) -> Callable[..., Any]:
    """As one graph."""
    compiled = torch.compile(function, backend=BACKEND, fullgraph=True, dynamic=dynamic)

    def run(*arguments: Any) -> Any:
        try:
            with ExitStack() as stack:
                stack.enter_context(torch._dynamo.config.patch(_TRACING))
                # Sizes that happen to be equal at first need not stay so.
                stack.enter_context(shape_config.patch(use_duck_shape=False))  # type: ignore[attr-defined]
                return compiled(*arguments)
        except torch._dynamo.exc.ShortenTraceback as error:  # the base of the backend's failures
            cause = " ".join(str(error).splitlines()[:2])
            raise UserError(
                f"torch could not compile the model ({cause}). It needs a C++ compiler, and "
                "Triton on a GPU. --compile 0 trains without"
            ) from error

    return run


@cache
def compile_fusable(function: Callable[..., Any]) -> Callable[..., Any]:
    compiled = compile_whole(function, dynamic=True)

    def run(x: Tensor, *others: Any) -> Any:
        return compiled(*(_plain(argument, x.device) for argument in (x, *others)))

    return run


def _plain(argument: Any, device: torch.device) -> Any:
    """Without what would make torch compile again: a view's base, or a changing number."""
    if type(argument) is tuple:
        numbers = (n if torch.is_tensor(n) else torch.full((), n, device=device) for n in argument)
        return tuple(_plain(number, device) for number in numbers)
    if isinstance(argument, Tensor) and not (argument.requires_grad and torch.is_grad_enabled()):
        return argument.detach()
    return argument
