import pickle

import numpy as np
import pytest
import soundfile
import torch

from labelled import by_id, edit_train
from synthetic import make_corpus, speech_like, write_clips
from ziphubert.cli.main import main
from ziphubert.data.audio import frame_count
from ziphubert.data.index import open_split
from ziphubert.data.prepare import prepare
from ziphubert.errors import UserError
from ziphubert.labels import pieces, shards
from ziphubert.labels.features import BalancedMfcc, Mfcc
from ziphubert.labels.kmeans import nearest
from ziphubert.labels.labelling import label
from ziphubert.labels.store import current_codebook, has_labels, open_labels


@pytest.fixture
def corpus(tmp_path, monkeypatch):
    monkeypatch.setattr(shards, "SHARD_SECONDS", 4)
    return make_corpus(tmp_path, count=12, num_clusters=6)


@pytest.mark.parametrize("split", ["train", "dev"])
def test_the_codebook_alone_gives_the_stored_labels(corpus, split):
    index = open_split(corpus, split)
    labels = pickle.loads(pickle.dumps(open_labels(index, corpus / "labels")))
    assert (labels.rate, labels.num_clusters) == (50, 6)
    np.testing.assert_array_equal(labels.counts, frame_count(index.samples))
    centres = torch.from_numpy(labels.codebook["centres"])
    for i in range(len(index)):
        np.testing.assert_array_equal(labels[i], nearest(Mfcc()(index.read(i)), centres)[0])


def test_labels_follow_the_phones(corpus):
    labels = np.concatenate(list(by_id(corpus).values()))
    assert (labels[1:] == labels[:-1]).mean() > 0.8
    assert np.bincount(labels).max() < 0.3 * len(labels)


def test_the_command_and_its_summary(corpus, tmp_path, capsys):
    arguments = ["--manifest-dir", str(corpus), "--label-dir", str(tmp_path / "other")]
    main(["label", *arguments, "--num-clusters", "5", "--memory-mb", "0.1"])
    labels = np.concatenate(list(by_id(corpus, tmp_path / "other").values()))
    summary = capsys.readouterr().out
    assert f"{len(labels)} frames of 12 cuts" in summary
    assert "5 of 5 used" in summary
    assert f"commonest {np.bincount(labels).max() / len(labels):.1%}" in summary
    with pytest.raises(SystemExit, match="frames, too few for --num-clusters 5000"):
        main(["label", *arguments, "--num-clusters", "5000"])
    with pytest.raises(SystemExit, match=r"--memory-mb 0.01 holds \d+ frames"):
        main(["label", *arguments, "--memory-mb", "0.01"])


def test_silence_with_any_dc_gets_one_label(tmp_path):
    rng = np.random.default_rng(0)
    for number in range(8):
        audio = np.concatenate([speech_like(rng, 16000), np.zeros(16000)]) + 0.05 * number
        soundfile.write(tmp_path / f"{number}.wav", audio, 16000)
    prepare(tmp_path, tmp_path)
    assert label(tmp_path, tmp_path / "labels", num_clusters=20).usage.min() > 0
    assert len({cluster for labels in by_id(tmp_path).values() for cluster in labels[53:]}) == 1


def test_labels_are_joined_by_id(corpus):
    before = by_id(corpus)
    edit_train(corpus, lambda cuts: cuts[:1:-1])
    after = by_id(corpus)
    assert len(after) == 10
    assert after.items() <= before.items()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"id": "new"}, r"1 of \d+ cuts have no labels \(new\)"),
        ({"duration": 0.5}, r"cut clip-\d+.flac has 8000 samples .* its \d+ labels at 50 Hz"),
    ],
)
def test_labels_that_do_not_fit_are_refused(corpus, change, message):
    edit_train(corpus, lambda cuts: [*cuts[:-1], cuts[-1] | change])
    with pytest.raises(UserError, match=message):
        by_id(corpus)


def test_other_audio_of_the_same_length_needs_new_labels(corpus, tmp_path):
    path = tmp_path / "audio" / "clip-0003.flac"
    soundfile.write(path, soundfile.read(path)[0][::-1], 16000)
    prepare(tmp_path / "audio", corpus, dev_share=0.1)
    with pytest.raises(UserError, match=r"clip-0003\.flac changed after labelling"):
        by_id(corpus)
    label(corpus, corpus / "labels", num_clusters=6)
    assert len(by_id(corpus)) == 12


def test_a_cut_that_moved_in_its_recording_needs_new_labels(corpus):
    edit_train(corpus, lambda cuts: [cut | {"duration": 0.5} for cut in cuts])
    label(corpus, corpus / "labels", num_clusters=6)
    edit_train(corpus, lambda cuts: [*cuts[:-1], cuts[-1] | {"start": 0.25}])
    with pytest.raises(UserError, match="changed after labelling"):
        by_id(corpus)


def test_a_cut_shorter_than_a_frame_has_no_labels(corpus):
    edit_train(corpus, lambda cuts: [*cuts, cuts[0] | {"id": "blip", "duration": 0.01}])
    label(corpus, corpus / "labels", num_clusters=6)
    assert by_id(corpus)["blip"] == []


def test_an_absent_dev_split_has_no_labels(tmp_path):
    write_clips(tmp_path, 1)
    prepare(tmp_path, tmp_path)
    label(tmp_path, tmp_path / "labels", num_clusters=3)
    assert len(open_labels(open_split(tmp_path, "dev"), tmp_path / "labels").counts) == 0


def test_a_cut_in_both_splits_is_refused(corpus):
    (corpus / "dev.jsonl.gz").write_bytes((corpus / "train.jsonl.gz").read_bytes())
    with pytest.raises(UserError, match="in both train and dev"):
        label(corpus, corpus / "labels")


@pytest.mark.parametrize("name", ["labels.json", "*/codebook.table", "*/train-0001.table"])
@pytest.mark.parametrize("content", [None, b"{}"])
def test_a_lost_or_damaged_file_is_named_and_made_again(corpus, name, content):
    before = by_id(corpus)
    (path,) = (corpus / "labels").glob(name)
    path.unlink()
    if content:
        path.write_bytes(content)
    with pytest.raises(UserError, match=rf"({path.name}: |has no labels).*run `ziphubert label`"):
        by_id(corpus)
    label(corpus, corpus / "labels", num_clusters=6)
    assert by_id(corpus) == before


def test_earlier_labels_come_back_without_work(corpus, tmp_path):
    first = by_id(corpus)
    label(corpus, corpus / "labels", num_clusters=4)
    assert by_id(corpus) != first
    (tmp_path / "audio").rename(tmp_path / "away")
    label(corpus, corpus / "labels", num_clusters=6)
    assert by_id(corpus) == first


def test_workers_give_the_same_labels(corpus, tmp_path, monkeypatch):
    monkeypatch.setattr(pieces, "_ORDER_FRAMES", 100)
    label(corpus, tmp_path / "other", num_clusters=6, workers=2)
    assert by_id(corpus, tmp_path / "other") == by_id(corpus)


@pytest.mark.parametrize("workers", [0, 1])
def test_unreadable_cuts_are_listed_and_tried_again(corpus, tmp_path, workers):
    before, other, book = by_id(corpus), tmp_path / "other", current_codebook(corpus / "labels")
    names = [open_split(corpus, "train").cut_id(i) for i in (1, 4, 5)]
    paths = [tmp_path / "audio" / name for name in names]
    contents = [path.read_bytes() for path in paths]
    paths[0].unlink()
    paths[1].write_bytes(b"")
    paths[2].write_bytes(contents[2][:3000])
    with pytest.raises(UserError, match=r"3 of 12 cuts cannot be read, more than --max-unreadable"):
        label(corpus, other, codebook=book, workers=workers)
    assert not has_labels(other)

    summary = label(corpus, other, codebook=book, max_unreadable=0.3).summary()
    assert "left out  3 unreadable cuts" in summary
    lines = (other / "unreadable.txt").read_text().splitlines()
    assert [line.split(":")[0] for line in lines] == [f"cut {name}" for name in sorted(names)]
    assert by_id(corpus, other) == before | {name: [] for name in names}

    for path in (tmp_path / "audio").iterdir():
        path.unlink()  # only the cuts that failed may be read again
    for path, content in zip(paths, contents, strict=True):
        path.write_bytes(content)
    label(corpus, other, codebook=book)
    assert by_id(corpus, other) == before
    assert not (other / "unreadable.txt").exists()


def test_audio_that_is_all_gone_stops_before_the_fit(corpus, tmp_path):
    old = by_id(corpus)
    (tmp_path / "audio").rename(tmp_path / "away")
    with pytest.raises(UserError, match=r"most of the training audio cannot be read.*clip-"):
        label(corpus, corpus / "labels", num_clusters=4)
    assert by_id(corpus) == old


@pytest.mark.parametrize("source", ["labels", "labels/set-*/codebook.table"])
def test_a_saved_codebook_labels_new_data(corpus, tmp_path, source):
    write_clips(tmp_path / "new", 3, seed=7)
    prepare(tmp_path / "new", new := tmp_path / "new-manifests")
    command = ["label", "--manifest-dir", str(new), "--codebook", str(next(corpus.glob(source)))]
    main(command)
    book, index = current_codebook(corpus / "labels"), open_split(new, "train")
    labels = open_labels(index, new / "labels")
    assert labels.codebook_id == book["id"]
    expected, _ = nearest(Mfcc()(index.read(0)), torch.from_numpy(book["centres"]))
    np.testing.assert_array_equal(labels[0], expected)
    with pytest.raises(SystemExit, match="--num-clusters is 9, but --codebook has 6"):
        main([*command, "--num-clusters", "9"])
    with pytest.raises(SystemExit, match="MFCCs, which have no --layer"):
        main([*command, "--layer", "1"])


def test_a_codebook_remembers_whether_its_mfccs_were_balanced(corpus, tmp_path):
    def run(name, *flags):
        main(["label", f"--manifest-dir={corpus}", f"--label-dir={tmp_path / name}", *flags])
        return by_id(corpus, tmp_path / name)

    fitted = run("fitted", "--balanced=1", "--num-clusters=6")
    centres = torch.from_numpy(current_codebook(tmp_path / "fitted")["centres"])
    index = open_split(corpus, "train")
    assert fitted[index.cut_id(0)] == nearest(BalancedMfcc()(index.read(0)), centres)[0].tolist()
    assert run("again", f"--codebook={tmp_path / 'fitted'}") == fitted
    with pytest.raises(SystemExit, match=r"fitted with features mfcc, but .* balanced-mfcc"):
        run("mixed", f"--codebook={corpus / 'labels'}", "--balanced=1")
