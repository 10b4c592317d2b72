import shutil
import tracemalloc

import numpy as np
import pytest
import soundfile
import torch

import spoken
import ziphubert
from synthetic import RATE, speech_like
from ziphubert.cli.main import main
from ziphubert.data.index import open_split
from ziphubert.inference import embed_files
from ziphubert.inference.teachers import Teacher
from ziphubert.labels.store import open_labels

AUDIO = speech_like(np.random.default_rng(0), 7 * RATE)


def run(command, *arguments):
    main([command, *map(str, arguments)])


def write(path, audio=AUDIO[:RATE]):
    path.parent.mkdir(parents=True, exist_ok=True)
    soundfile.write(path, audio, RATE, "FLOAT" if path.suffix == ".wav" else None)
    return path


def written(folder):
    files = (path for path in folder.rglob("*") if path.is_file())
    return {path.relative_to(folder).as_posix(): np.load(path) for path in files}


def assert_agree(one, other):
    np.testing.assert_allclose(one, other, atol=1e-4, rtol=0, strict=True)


def test_bfloat16_gives_float32_features_close_to_the_exact_ones(finetuned, tmp_path):
    audio = write(tmp_path / "a.wav")
    for narrow in (0, 1):
        run("embed", finetuned, audio, "--out", tmp_path / str(narrow), "--use-bf16", narrow)
    exact, near = (np.load(tmp_path / name / "a.npy") for name in "01")
    assert near.dtype == np.float32
    assert 1e-4 < np.linalg.norm(near - exact) / np.linalg.norm(exact) < 0.03


@pytest.mark.parametrize("layer", [None, 1])
def test_files_in_a_batch_get_what_they_would_alone(finetuned, tmp_path, layer):
    sizes = {"a": 8000, "b": 16000, "c": 15000, "one": 1, "short": 399, "frame": 400}
    for name, samples in sizes.items():
        write(tmp_path / "in" / f"{name}.wav", AUDIO[-samples:])
    run("embed", finetuned, tmp_path / "in", "--out", tmp_path / "out", "--layer", layer)
    found, model = written(tmp_path / "out"), ziphubert.load(finetuned)
    assert [len(found[f"{name}.npy"]) for name in sizes] == [24, 49, 46, 0, 0, 1]
    for name, samples in sizes.items():
        expected = model.embed(AUDIO[-samples:], RATE, layer=layer).values
        assert_agree(found[f"{name}.npy"], expected.numpy())


def test_a_long_file_keeps_its_silence_and_its_timing(pretrained, tmp_path, short_pieces):
    audio = np.concatenate([AUDIO[: 2 * RATE], np.zeros(3 * RATE, np.float32), AUDIO[:30001]])
    path, model = write(tmp_path / "long.wav", audio), ziphubert.load(pretrained)
    run("embed", pretrained, path, "--out", tmp_path / "frames", "--max-duration", 0.1)
    found = np.load(tmp_path / "frames" / "long.npy")
    assert found.shape == ((len(audio) - 80) // 320, 24)
    seen = torch.tensor(audio[150 * 320 :])[None]
    assert_agree(found[200:300], model.network.encode(seen).output[0, 50:150].detach().numpy())

    mean, std = found.mean(0), found.std(0)
    for pooling, expected in {"mean": mean, "mean-std": np.concatenate([mean, std])}.items():
        run("embed", pretrained, path, "--out", tmp_path / pooling, "--pool", pooling)
        assert_agree(np.load(tmp_path / pooling / "long.npy"), expected)


def test_a_long_file_is_written_while_it_is_read(pretrained, tmp_path, short_pieces, monkeypatch):
    out, on_disk, in_memory = tmp_path / "out", [], []

    def seconds(*_):
        for _ in range(60):
            on_disk.append(sum(path.stat().st_size for path in out.iterdir()))
            in_memory.append(tracemalloc.get_traced_memory()[0])
            yield AUDIO[:RATE].copy()
            tracemalloc.start()

    monkeypatch.setattr(embed_files, "stream_audio", seconds)
    try:
        run("embed", pretrained, write(tmp_path / "a.wav"), "--out", out, "--max-duration", 0.5)
    finally:
        tracemalloc.stop()
    assert len(np.load(out / "a.npy")) == 2999
    assert on_disk[-1] > 0.8 * (out / "a.npy").stat().st_size
    assert max(in_memory) < 30 * RATE * 4


def test_cluster_ids_are_the_teachers_labels(pretrained, tmp_path, short_pieces, monkeypatch):
    monkeypatch.setattr(Teacher, "context", 50)
    monkeypatch.setattr(Teacher, "label_piece", 100)
    clips = {"long": (AUDIO, None), "a": (AUDIO[:9000], None), "b": (AUDIO[-10000:], None)}
    corpus = spoken.write_corpus(tmp_path / "corpus", train=clips, dev=spoken.utterances(1))
    run("label", "--manifest-dir", corpus, "--teacher", pretrained, "--num-clusters", 9)
    embed = ["embed", pretrained, corpus, "--codebook", corpus / "labels", "--out"]
    run(*embed, tmp_path / "out")
    found, index = written(tmp_path / "out"), open_split(corpus, "train")
    labels = open_labels(index, corpus / "labels")
    assert set(found["long.npy"]) == set(range(9))
    for cut in range(len(clips)):
        np.testing.assert_array_equal(found[f"{index.cut_id(cut)}.npy"], labels[cut])

    with pytest.raises(SystemExit, match=r"--layer is 2, but the codebook .* on layer 1"):
        run(*embed, tmp_path / "no", "--layer", 2)
    embed[1] = pretrained / "checkpoint-0.pt"
    with pytest.raises(SystemExit, match=r"on other weights, those of .*checkpoint-2\.pt"):
        run(*embed, tmp_path / "no")
    embed[4] = pretrained
    with pytest.raises(SystemExit, match="fitted on mfcc features; `ziphubert label --teacher"):
        run(*embed, tmp_path / "no")
    assert not (tmp_path / "no").exists()


def test_two_inputs_never_share_an_output(pretrained, tmp_path):
    names = ["x/a.wav", "x/a.flac", "y/a.wav", "y/deep/b.wav"]
    paths = [write(tmp_path / name, AUDIO[: 400 + 320 * n]) for n, name in enumerate(names)]
    run("embed", pretrained, *paths, tmp_path / "y/../x", "--out", tmp_path / "out")
    frames = {name: len(values) for name, values in written(tmp_path / "out").items()}
    assert frames == {"x/a.wav.npy": 1, "x/a.flac.npy": 2, "y/a.npy": 3, "y/deep/b.npy": 4}

    (tmp_path / "x/link").symlink_to(tmp_path / "y/deep")
    for clash in (tmp_path / "x/link/../a.wav", write(tmp_path / "x/a.wav.flac")):
        with pytest.raises(SystemExit, match="would both be written to"):
            run("embed", pretrained, *paths[:2], clash, "--out", tmp_path / "no")


def test_existing_files_are_replaced_only_when_asked(pretrained, tmp_path):
    paths = [write(tmp_path / f"{name}.wav") for name in "ab"]
    np.save(tmp_path / "b.npy", [7])
    embed = ["embed", pretrained, *paths, "--out", tmp_path]
    with pytest.raises(SystemExit, match=r"b\.npy: exists; --overwrite 1"):
        run(*embed)
    assert not (tmp_path / "a.npy").exists()
    for _ in range(2):
        run(*embed, "--skip-existing", 1)
    assert [len(np.load(tmp_path / f"{name}.npy")) for name in "ab"] == [49, 1]
    run(*embed, "--overwrite", 1)
    assert len(np.load(tmp_path / "b.npy")) == 49


def test_bad_files_are_reported_and_the_rest_done(pretrained, tmp_path, short_pieces, caplog):
    folder = write(tmp_path / "in/a.wav").parent
    (folder / "b.wav").touch()
    (folder / "c.wav").write_bytes(b"not audio")
    write(folder / "d.wav", np.append(np.tile(AUDIO, 5), np.nan))  # after some frames are written
    write(folder / "e.wav", np.sign(AUDIO[:RATE]) * 3e38)
    shutil.copy(folder / "a.wav", folder / "z.wav")
    embed = ["embed", pretrained, "--max-duration", 1]
    with pytest.raises(SystemExit, match="5 of 7 inputs could not be embedded"):
        run(*embed[:2], folder, "gone.wav", *embed[2:], "--out", tmp_path / "out")
    found = written(tmp_path / "out")
    assert found.keys() == {"a.npy", "z.npy"}
    assert_agree(found["a.npy"], found["z.npy"])
    for cause in ("b.wav: is empty", "c.wav: is corrupt", "d.wav: has samples that are NaN"):
        assert cause in caplog.text
    assert "e.wav: gives features that are not finite" in caplog.text and "gone.wav" in caplog.text

    click = write(tmp_path / "click.wav", AUDIO[:399])
    with pytest.raises(SystemExit, match="1 of 1 inputs"):
        run("embed", pretrained, click, "--out", tmp_path / "out", "--pool", "mean")
    assert "click.wav: is shorter than one frame" in caplog.text


def test_a_bad_layer_lists_the_valid_ones(pretrained, tmp_path):
    for layer in (0, 3):
        with pytest.raises(SystemExit, match=r"--layer is \d, but the encoder stacks .* are 1, 2$"):
            run("embed", pretrained, write(tmp_path / "a.wav"), "--out", tmp_path, "--layer", layer)
