"""Marking the runs of elementwise operations that a compiler may turn into single kernels."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import wraps
from typing import Any, TypeVar, cast

Function = TypeVar("Function", bound=Callable[..., Any])
Compiler = Callable[[Callable[..., Any]], Callable[..., Any]]

# Not local to a thread: on a GPU the backward pass runs in another.
_compiler: Compiler | None = None


def fusable(function: Function) -> Function:
    """It must be pure, and hold no gradient site."""

    @wraps(function)
    def run(*arguments: Any) -> Any:
        return (function if _compiler is None else _compiler(function))(*arguments)

    return cast(Function, run)


@contextmanager
def fusing(compiler: Compiler) -> Iterator[None]:
    """Within it, `compiler(function)` stands in for each fusable function."""
    global _compiler
    before, _compiler = _compiler, compiler
    try:
        yield
    finally:
        _compiler = before
