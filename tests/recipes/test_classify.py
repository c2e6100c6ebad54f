import gzip
import hashlib
import http.server
import os
import struct
import tarfile
import threading
from functools import partial

import numpy as np
import pytest
import torch
from PIL import Image

import perdure
from perdure.recipes import classify
from perdure.recipes.classify import readers, sources, splits
from perdure.recipes.classify.augment import augment
from perdure.recipes.classify.data import load_data
from perdure.recipes.classify.training import evaluate
from perdure.results.figures import read_figures

TRAIN = 'train = "perdure.recipes.classify:train"\n'


def one_run(project, **config):
    project.write("c.toml", TRAIN)
    return project.inline(set=config).runs[0]


def bright_and_dark(count, shape):
    y = np.arange(count) % 2
    return (np.random.RandomState(0).rand(count, *shape).T * 100 + 150 * y).T.astype(np.uint8), y.astype(np.uint8)


def write_idx(folder):
    x, y = bright_and_dark(40, (6, 6))
    folder.mkdir()
    for name, array in zip(sources.PUBLISHED["mnist"].files, (x, y, x[:10], y[:10]), strict=True):
        header = struct.pack(f">HBB{array.ndim}I", 0, 8, array.ndim, *array.shape)
        (folder / name).write_bytes(gzip.compress(header + array.tobytes()))
    return x


@pytest.mark.parametrize(
    ("name", "shape", "count"),
    [("mlp", (1, 28, 28), 109_386), ("cnn", (1, 28, 28), 421_642), ("deep_cnn", (3, 32, 32), 620_810)],
)
def test_the_models_have_the_published_sizes_and_adapt(name, shape, count):
    assert sum(parameter.numel() for parameter in classify.build_model(name, shape, 10).parameters()) == count
    assert classify.build_model(name, (2, 3, 11), 4)(torch.zeros(5, 2, 3, 11)).shape == (5, 4)


def test_it_learns_digits_and_scores_the_test_split_with_the_best_weights(project):
    run = one_run(project, epochs=9, learning_rate=0.03, lr_schedule="step")
    rows = run.metrics()
    assert run.results["test/accuracy"] > 0.93
    assert [row["learning_rate"] for row in rows] == pytest.approx([0.03] * 3 + [0.003] * 3 + [0.0003] * 3)
    best = max(rows, key=lambda row: row["val/accuracy"])
    assert (run.results["best_val_epoch"], run.results["best_val_accuracy"]) == (best["step"], best["val/accuracy"])
    assert all(row["gap"] == row["train/accuracy"] - row["val/accuracy"] for row in rows)
    assert len(run.metrics(system=True)) == 9

    model, data = classify.build_model("mlp", (1, 8, 8), 10), load_data(classify.Config(), None, None)
    model.load_state_dict(run.weights(pin="best"))
    assert evaluate(model, data.val, "cpu").loss == pytest.approx(best["val/loss"])
    assert evaluate(model, data.test, "cpu").accuracy == run.results["test/accuracy"]
    (figure,) = read_figures(run.folder)
    counts = np.array(figure["cells"]["values"])
    assert counts.trace() / counts.sum() == pytest.approx(run.results["test/accuracy"])


def test_the_residual_network_learns_digits_with_muon_and_smoothed_labels(project):
    run = one_run(project, model="resnet", optimizer="muon", learning_rate=0.005, label_smoothing=0.2, epochs=3)
    last, floor = run.metrics()[-1], -(0.82 * np.log(0.82) + 9 * 0.02 * np.log(0.02))
    assert run.results["test/accuracy"] > 0.95
    assert last["val/loss"] < floor < last["train/loss"], "the entropy of a smoothed label lies between them"
    assert classify.build_model("resnet", (2, 3, 11), 4)(torch.zeros(5, 2, 3, 11)).shape == (5, 4)


def test_a_huge_rate_diverges(project):
    assert one_run(project, learning_rate=50.0, optimizer="sgd").state == "diverged"


def test_a_new_behaviour_version_marks_runs_stale(project, monkeypatch):
    assert not one_run(project, epochs=1).stale
    monkeypatch.setattr(classify, "BEHAVIOUR", classify.BEHAVIOUR + 1)
    assert one_run(project, epochs=1).stale


def test_folds_are_stratified_and_cover_the_data_once():
    labels = np.repeat([0, 1, 2], [50, 31, 9])
    held = [splits.split(labels, fold, 4, 0.1) for fold in range(4)]
    assert sorted(np.concatenate([val for _, val in held])) == list(range(90))
    for train, val in held:
        assert sorted([*train, *val]) == list(range(90))
        assert np.abs(np.bincount(labels[val]) - np.bincount(labels) / 4).max() < 1
    assert np.bincount(labels[splits.split(labels, None, None, 0.2)[1]]).tolist() == [10, 6, 2]


@pytest.mark.parametrize("style", ["digits", "clothes", "objects", "photos"])
def test_augmentation_grows_with_strength(style):
    ramp = torch.linspace(0, 1, 16).expand(200, 3, 16, 16)
    torch.manual_seed(0)
    changes = [(augment(ramp, style, strength) - ramp).abs().mean() for strength in (0, 0.2, 1)]
    assert 0 == changes[0] < changes[1] < changes[2]
    moved = augment(ramp, style, 0.5)
    flipped = (moved[:, 0, 8, 4] > moved[:, 0, 8, 11]).float().mean()
    assert flipped == (0 if style == "digits" else pytest.approx(0.5, abs=0.1))


def test_class_folders(project):
    for split, count in (("train", 40), ("test", 10)):
        for index, (image, label) in enumerate(zip(*bright_and_dark(count, (9, 7, 3)), strict=True)):
            folder = project.root / "images" / split / ["dark", "é bright"][label]
            folder.mkdir(parents=True, exist_ok=True)
            Image.fromarray(image).save(folder / f"{index}.{['png', 'JPG'][index % 3 == 0]}")
    project.write("images/train/dark/.DS_Store", "")
    assert one_run(project, data="images", epochs=5, val_fraction=0.3).results["test/accuracy"] == 1

    Image.new("L", (20, 20)).save(folder / "other.png")
    assert 'Set "image_size"' in one_run(project, data="images").error
    assert one_run(project, data="images", image_size=8, epochs=1).state == "done"
    (folder / "broken.png").write_text("not an image")
    assert "broken.png cannot be read" in one_run(project, data="images", image_size=8).error


def test_npz_with_named_labels_and_float_images(project):
    x, y = bright_and_dark(40, (5, 5, 3))
    np.savez(project.root / "own.npz", X=x * 10.0, y=np.array(["night", "day"])[y])
    run = one_run(project, data="own.npz", epochs=5, model="cnn")
    assert run.results["val/accuracy"] == 1
    assert "test/accuracy" not in run.results


def test_a_data_set_is_decoded_once(tmp_path, monkeypatch):
    x = write_idx(tmp_path / "idx")
    config = classify.Config(data="mnist", data_dir=str(tmp_path / "idx"))
    load_data(config, None, None)
    monkeypatch.setattr(gzip, "open", pytest.fail)
    assert np.array_equal(load_data(config, 0, 2).train.images[:, 0], x)


@pytest.mark.parametrize(
    ("spoil", "said"),
    [
        (lambda packed: packed[:-8] + bytes(4) + packed[-4:], "CRC check failed"),
        (lambda packed: gzip.compress(gzip.decompress(packed) + bytes(36)), "more data than its header says"),
    ],
)
def test_a_damaged_idx_file_is_refused(tmp_path, spoil, said):
    write_idx(tmp_path / "idx")
    file = tmp_path / "idx" / "train-images-idx3-ubyte.gz"
    file.write_bytes(spoil(file.read_bytes()))
    with pytest.raises(perdure.BadInput, match=said):
        load_data(classify.Config(data="mnist", data_dir=str(file.parent)), None, None)


def test_cifar_is_read_from_its_archive(tmp_path):
    with tarfile.open(tmp_path / "cifar-10-binary.tar.gz", "w:gz") as archive:
        for label, name in enumerate(readers.CIFAR_BATCHES):
            (tmp_path / "batch").write_bytes(bytes([label] + [10] * 1024 + [20] * 1024 + [30] * 1024) * 2)
            archive.add(tmp_path / "batch", f"cifar-10-batches-bin/{name}")
    data = load_data(classify.Config(data="cifar10", data_dir=str(tmp_path)), None, None)
    assert (data.shape, data.train.images[3, :, 5, 7].tolist()) == ((3, 32, 32), [10, 20, 30])
    assert (data.train.labels.tolist(), data.test.labels.tolist()) == ([0, 0, 1, 1, 2, 2, 3, 3, 4, 4], [5, 5])


def test_a_download_is_checked_against_its_checksum(tmp_path, monkeypatch):
    x = write_idx(tmp_path / "served")
    monkeypatch.setenv("PERDURE_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    handler = partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path / "served")
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        url, real = f"http://127.0.0.1:{server.server_port}/", sources.PUBLISHED["mnist"].files
        monkeypatch.setitem(sources.PUBLISHED, "mnist", sources.Published(url, real, readers.read_idx))
        with pytest.raises(perdure.BadInput, match=r"could not be downloaded.*MD5 hash.*data_dir"):
            load_data(classify.Config(data="mnist"), None, None)
        sums = {name: hashlib.md5((tmp_path / "served" / name).read_bytes()).hexdigest() for name in real}
        monkeypatch.setitem(sources.PUBLISHED, "mnist", sources.Published(url, sums, readers.read_idx))
        assert np.array_equal(load_data(classify.Config(data="mnist"), None, None).train.images[:, 0], x)
        server.shutdown()


@pytest.mark.skipif(
    not os.path.isdir(sources.INSTALLED["fashion"]), reason="Debian's dataset-fashion-mnist is not installed"
)
def test_the_real_fashion_mnist_is_read_whole():
    data = load_data(classify.Config(data="fashion"), None, None)
    assert np.bincount(data.train.labels).tolist() == [6000] * 10
    assert (len(data.train.rows), len(data.val.rows), len(data.test.rows), data.shape) == (
        54_000,
        6000,
        10_000,
        (1, 28, 28),
    )


@pytest.mark.parametrize(
    ("config", "said"),
    [
        ({"data": "no/such/folder"}, '"data" is "no/such/folder", which is not'),
        ({"data": "fasion"}, 'Did you mean "fashion"'),
        ({"data": "mnist", "data_dir": "missing"}, '"data_dir" is "missing", which is not a folder'),
        ({"data": "mnist", "data_dir": "."}, "should contain train-images-idx3-ubyte.gz"),
        ({"data": "."}, "a folder of images for each class"),
        ({"data": "c.toml"}, "not an .npz file"),
        ({"dropout": 1.5}, "from 0.0 to 0.95"),
    ],
)
def test_missing_data_is_refused_before_anything_trains(project, config, said):
    with pytest.raises(perdure.BadInput, match=said):
        one_run(project, **config)
    assert not (project.root / "runs").exists()
