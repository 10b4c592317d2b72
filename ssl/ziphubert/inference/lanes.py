"""Running batches side by side on a CPU.

Cores that share one operator wait for each other thousands of times in a batch, and leave the
small operators to one of them. Each with a batch of its own, they are a fifth faster.
"""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import torch

Item = TypeVar("Item")
Result = TypeVar("Result")

LANE_SECONDS = 15.0  # of audio; in smaller batches the deepest stack's products are inefficient


def count_lanes(seconds: float, longest: float) -> int:
    """The most that share the threads evenly, and about so many seconds in rows of `longest`."""
    if torch.is_autocast_enabled("cpu"):  # it holds for the caller's thread only
        return 1
    threads, most = torch.get_num_threads(), max(1, round(seconds / max(LANE_SECONDS, longest)))
    return max(lanes for lanes in range(1, min(threads, most) + 1) if threads % lanes == 0)


def in_lanes(function: Callable[[Item], Result], items: Sequence[Item], lanes: int) -> list[Result]:
    """`function` must set its own gradient mode, which belongs to a thread."""
    if lanes == 1 or len(items) < 2 * lanes:  # a lane would idle for much of the time
        return [function(item) for item in items]
    threads = torch.get_num_threads()
    try:
        with ThreadPoolExecutor(lanes, initializer=_keep_to, initargs=(threads // lanes,)) as pool:
            return list(pool.map(function, items))
    finally:
        torch.set_num_threads(threads)  # the lanes have also set the default of later threads


def _keep_to(threads: int) -> None:
    torch.get_num_threads()  # a thread takes the default at its first use, so let that be now
    torch.set_num_threads(threads)
