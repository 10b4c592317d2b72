import numpy as np
import pytest
import soundfile
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.signal import savgol_filter

from labelled import file_cut, write_cuts
from synthetic import speech_like, write_clips
from ziphubert.data.index import open_split
from ziphubert.data.prepare import prepare
from ziphubert.labels.features import BalancedMfcc, Mfcc
from ziphubert.labels.pieces import cut_pieces, map_pieces, sample_features

mfcc, balanced = Mfcc(), BalancedMfcc()


@settings(max_examples=25, derandomize=True, deadline=None, database=None)
@given(st.integers(400, 4000), st.data())
def test_frame_t_covers_samples_320t_to_320t_plus_400(samples, data):
    position = data.draw(st.integers(0, samples - 1))
    silence = np.zeros(samples, np.float32)
    click = silence.copy()
    click[position] = 1
    changed = (mfcc(click) - mfcc(silence))[:, :13].abs().amax(dim=1) > 1e-3
    starts = range(0, samples - 399, 320)
    assert changed.tolist() == [start <= position < start + 400 for start in starts]


def test_deltas_are_slopes_over_five_10_ms_frames():
    audio = speech_like(np.random.default_rng(0), 16000)
    even, odd = mfcc(audio).numpy(), mfcc(audio[160:]).numpy()
    cepstra = np.stack([even[:, :13], odd[:, :13]], axis=1).reshape(-1, 13)
    deltas = savgol_filter(cepstra, 5, 1, deriv=1, axis=0, mode="nearest")
    second = savgol_filter(deltas, 5, 1, deriv=1, axis=0, mode="nearest")
    np.testing.assert_allclose(even[:, 13:], np.hstack([deltas, second])[::2], atol=1e-3)


@pytest.mark.filterwarnings("ignore")
def test_cepstra_are_lhotses():
    from lhotse.features.kaldi.layers import Wav2MFCC

    audio = np.random.default_rng(0).normal(0, 0.3, 8000).astype(np.float32)
    plain = Wav2MFCC(snip_edges=True, high_freq=0.0)(torch.from_numpy(audio * 32768)[None])[0]
    torch.testing.assert_close(mfcc(audio)[:, :13], plain[::2], atol=0.05, rtol=0)


def test_dc_does_not_count():
    audio = speech_like(np.random.default_rng(0), 8000)
    audio[4000:] = 0
    torch.testing.assert_close(mfcc(audio + 0.25), mfcc(audio), atol=0.1, rtol=0)


def test_digital_silence_is_one_point_among_the_quietest_frames():
    silence = mfcc(np.zeros(8000, np.float32))
    hiss = mfcc(np.random.default_rng(0).integers(-1, 2, 8000).astype(np.float32) / 32768)
    assert (silence - silence[0]).abs().max() < 1e-3
    centre = hiss.mean(dim=0)
    assert (silence[0] - centre).norm() < (hiss - centre).norm(dim=1).mean()


@given(st.floats(0.1, 1), st.floats(-0.5, 0.5))
def test_balanced_features_hardly_hear_the_level_or_the_microphone(gain, tilt):
    audio = speech_like(np.random.default_rng(0), 48000)
    other = (gain * (audio + tilt * np.roll(audio, 1))).astype(np.float32)
    clean = balanced(audio)
    assert (balanced(other) - clean).norm() < 0.1 * clean.norm()


def test_digital_silence_is_one_balanced_point_and_no_part_of_a_mean():
    speech = speech_like(np.random.default_rng(0), 16000)
    padded = balanced(np.pad(speech, (0, 160000)))
    torch.testing.assert_close(padded[:45], balanced(speech)[:45], atol=1, rtol=0)
    assert (padded[55:] - padded[-1]).abs().max() < 1e-2
    assert padded[-1, 0] < padded[:45, 0].min()


@pytest.mark.parametrize("mfcc", [mfcc, balanced], ids=["plain", "balanced"])
def test_a_long_cut_in_pieces_equals_the_whole(tmp_path, mfcc):
    audio = speech_like(np.random.default_rng(0), 65 * 16000)
    soundfile.write(tmp_path / "long.wav", audio, 16000)
    write_cuts(tmp_path / "train.jsonl.gz", [file_cut(tmp_path / "long.wav")])
    index = open_split(tmp_path, "train")
    done = map_pieces(mfcc, index, cut_pieces(mfcc, index, [0]), torch.clone, frames=0)
    pieces = [torch.from_numpy(result.values) for result in done]
    assert len(pieces) == 2
    torch.testing.assert_close(torch.cat(pieces), mfcc(index.read(0)), atol=1e-3, rtol=0)


@pytest.mark.parametrize("limit", [300, 10**9])
def test_a_sample_is_seeded_and_takes_no_frame_twice(tmp_path, limit):
    write_clips(tmp_path, 6, seconds=(2, 8))
    prepare(tmp_path, tmp_path)
    index = open_split(tmp_path, "train")
    everything = torch.cat([mfcc(index.read(i)) for i in range(len(index))])
    sample = sample_features(mfcc, index, limit, seed=0).vectors
    match = torch.cdist(sample.double(), everything.double()).min(dim=1)
    assert match.values.max() < 0.01
    assert len(match.indices.unique()) == len(sample) == min(limit, len(everything))
    assert torch.equal(sample, sample_features(mfcc, index, limit, seed=0).vectors)
    assert not torch.equal(sample, sample_features(mfcc, index, limit, seed=1).vectors)


def test_a_large_corpus_gives_fewer_frames_from_more_pieces(tmp_path):
    (path,) = write_clips(tmp_path, 1, seconds=(2, 2))
    write_cuts(tmp_path / "train.jsonl.gz", [file_cut(path, id=str(n)) for n in range(200)])
    sample = sample_features(mfcc, open_split(tmp_path, "train"), 495, seed=0)
    assert (len(sample.vectors), sample.pieces) == (495, 20)
