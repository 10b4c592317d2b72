"""A few lengths to crop all batches to, so that a GPU has few shapes to record."""

import numpy as np

_CANDIDATES = 512


def choose_lengths(sizes: np.ndarray, count: int) -> np.ndarray:
    """Up to `count` rising lengths that keep the most audio. The first fits the shortest cut."""
    step = -(-int(sizes.max()) // _CANDIDATES)
    cuts = np.bincount(sizes // step)
    used = np.flatnonzero(cuts)
    lengths, cuts = np.maximum(used * step, sizes.min()), cuts[used]
    longer = np.cumsum(cuts[::-1])[::-1]  # cuts of at least each length

    # gain[i, j] is the audio that length j adds to a choice whose longest is i.
    gain = ((lengths - lengths[:, None]) * longer).astype(np.float64)
    gain[np.tril_indices(len(lengths), -1)] = -np.inf
    kept, choices = np.where(np.arange(len(lengths)) == 0, 0, -np.inf), [[0] for _ in lengths]
    for _ in range(count - 1):
        options = kept[:, None] + gain
        kept, choices = options.max(0), [[*choices[i], j] for j, i in enumerate(options.argmax(0))]
    return np.unique(lengths[choices[kept.argmax()]])


def round_down(sizes: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    return lengths[np.searchsorted(lengths, sizes, side="right") - 1]
