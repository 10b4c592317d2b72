import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import golden
from ziphubert.inference.embedding import embed_recordings
from ziphubert.inference.lanes import count_lanes, in_lanes
from ziphubert.inference.runtime import TorchEncoder


@pytest.fixture
def threads():
    yield torch.set_num_threads
    torch.set_num_threads(1)


@pytest.mark.parametrize(
    ("count", "seconds", "lanes"), [(1, 60, 1), (2, 60, 2), (2, 10, 1), (6, 60, 3), (16, 60, 4)]
)
def test_lanes_share_the_threads_and_the_audio(threads, count, seconds, lanes):
    threads(count)
    assert count_lanes(seconds, 5) == lanes
    assert count_lanes(seconds, 36) == min(lanes, 2)
    with torch.autocast("cpu"):
        assert count_lanes(seconds, 5) == 1


def test_each_lane_has_its_share_and_the_caller_keeps_its_threads_even_after_an_error(threads):
    threads(4)
    assert in_lanes(lambda n: (n, torch.get_num_threads()), range(5), 2) == [
        (n, 2) for n in range(5)
    ]
    with pytest.raises(ZeroDivisionError):
        in_lanes(lambda n: 1 / n, range(5), 2)
    with ThreadPoolExecutor(1) as later:
        assert later.submit(torch.get_num_threads).result() == torch.get_num_threads() == 4


def test_features_are_the_same_in_lanes(threads):
    model, seen = golden.model("tiny").cpu().eval(), set()
    model.encoder.register_forward_hook(lambda *_: seen.add(threading.current_thread()))
    rng = np.random.default_rng(0)
    waves = [rng.normal(0, 0.1, size).astype(np.float32) for size in (900, 9000, 3000, 20000, 5000)]

    def features():
        embedded = embed_recordings(TorchEncoder(model), ([wave] for wave in waves), [None])
        return [stretch for recording in embedded for (stretch,) in recording]

    alone = features()
    threads(2)
    together = features()
    assert seen - {threading.current_thread()}
    assert not any(stretch.requires_grad for stretch in together)
    torch.testing.assert_close(together, alone)
