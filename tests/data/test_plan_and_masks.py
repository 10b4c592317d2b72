import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ziphubert.data.batching import BatchConfig, MaskConfig
from ziphubert.data.masks import channel_mask, frame_mask
from ziphubert.data.plan import Planner, batch_lengths
from ziphubert.data.shapes import choose_lengths, round_down


def batches(epoch):
    return [epoch[number].tolist() for number in range(len(epoch))]


@given(st.lists(st.integers(400, 160000), max_size=200), st.integers(1, 40), st.floats(10, 100))
def test_an_epoch_uses_each_cut_once_within_the_budget(sizes, buckets, seconds):
    sizes = np.array(sizes, dtype=np.int64)
    planner = Planner(np.arange(len(sizes)), sizes, BatchConfig(seconds, buckets), seed=1)
    for epoch in map(planner.epoch, (1, 2)):
        assert len(epoch) == len(planner)
        assert sorted(cut for batch in batches(epoch) for cut in batch) == list(range(len(sizes)))
        rows, longest = batch_lengths(epoch, sizes, np.maximum)
        assert longest.tolist() == [sizes[batch].max() for batch in batches(epoch)]
        assert (rows * longest <= seconds * 16000).all()


def test_order_follows_from_seed_and_epoch_and_little_is_cropped():
    sizes = np.random.default_rng(0).integers(32000, 250000, 20000)

    def plan(seed, epoch, **settings):
        return Planner(np.arange(len(sizes)), sizes, BatchConfig(**settings), seed).epoch(epoch)

    assert batches(plan(1, 3)) == batches(plan(1, 3))
    for other in (plan(1, 4), plan(2, 3)):
        assert not set(map(frozenset, batches(plan(1, 3)))) & set(map(frozenset, batches(other)))
    assert batches(plan(1, 3, shuffle=False)) == batches(plan(2, 4, shuffle=False))
    assert len(plan(1, 3, drop_last=True)) == len(plan(1, 3)) - 1
    rows, shortest = batch_lengths(plan(1, 3), sizes, np.minimum)
    assert (rows * shortest).sum() > 0.95 * sizes.sum()
    assert (rows * shortest).mean() > 0.9 * 300 * 16000


@pytest.mark.parametrize(
    ("rows", "frames", "share", "run"),
    [(1, 628, 0.566, 16.2), (19, 781, 0.52, 7.3), (52, 280, 0.47, 4.6), (140, 100, 0.38, 2.6)],
)
def test_masks_have_icefalls_statistics(rows, frames, share, run):
    rng = np.random.default_rng(0)
    masks = [frame_mask(rng, np.full(rows, frames), MaskConfig()) for _ in range(60)]
    assert all(len(set(mask.sum(1))) == 1 for mask in masks)
    mask = np.concatenate(masks)
    starts = (np.diff(mask.astype(int), prepend=0) == 1).sum()
    assert mask.mean() == pytest.approx(share, abs=0.015)
    assert mask.sum() / starts == pytest.approx(run, rel=0.12)


@given(
    st.lists(st.integers(1, 60), min_size=1, max_size=6),
    st.floats(0.01, 1),
    st.integers(1, 30),
    st.booleans(),
)
def test_every_row_keeps_a_visible_frame_and_padding_is_not_masked(lengths, prob, span, equal):
    mask = frame_mask(np.random.default_rng(0), np.array(lengths), MaskConfig(prob, span, equal))
    for row, length in zip(mask, lengths, strict=True):
        assert not row[:length].all()
        assert not row[length:].any()


def test_channel_masks_may_be_empty():
    config = MaskConfig(mask_channel_prob=0.02)
    counts = channel_mask(np.random.default_rng(0), 1000, 192, config).sum(1)
    assert set(counts) == {0, 10}
    assert (counts > 0).mean() == pytest.approx(0.02 * 192 / 10, abs=0.05)


@given(st.lists(st.integers(1, 400), min_size=1, max_size=9), st.integers(1, 4))
def test_no_other_lengths_keep_more_audio(sizes, count):
    def kept(lengths):
        return round_down(np.array(sizes), np.array(lengths)).sum()

    shortest, *others = sorted(set(sizes))
    choices = itertools.combinations(others, min(count - 1, len(others)))
    lengths = choose_lengths(np.array(sizes), count)
    assert len(lengths) <= count
    assert lengths[0] == shortest
    assert kept(lengths) == max(kept([shortest, *choice]) for choice in choices)


@given(st.lists(st.integers(400, 160000), min_size=1, max_size=200), st.integers(1, 5))
def test_with_few_sizes_all_batches_but_one_have_one_of_their_shapes(sizes, count):
    lengths = choose_lengths(np.array(sizes), count)
    cropped = round_down(np.array(sizes), lengths)
    assert (cropped <= sizes).all()
    planner = Planner(np.arange(len(sizes)), cropped, BatchConfig(30), seed=1, few_sizes=True)
    epoch = planner.epoch(1)
    assert sorted(cut for batch in batches(epoch) for cut in batch) == list(range(len(sizes)))
    rows, shortest = batch_lengths(epoch, cropped, np.minimum)
    assert (rows * shortest <= 30 * 16000).all()
    assert (rows != 30 * 16000 // shortest).sum() <= 1
