"""All of the nodule study that needs no Ultralytics."""

import json
import shutil

import numpy as np
import PIL.Image
import pytest
import SimpleITK as sitk
from scipy import ndimage

import perdure
from perdure.recipes.nodules import Config, detection, training
from perdure.recipes.nodules.collection import open_collection
from perdure.recipes.nodules.epochs import FITNESS, Epochs
from perdure.recipes.nodules.phantoms import write_phantoms
from perdure.recipes.nodules.prepared import link_dataset, prepare
from perdure.recipes.nodules.slices import Nodules, image_of
from perdure.recipes.nodules.tables import read_scans
from perdure.recipes.nodules.volumes import Grid, Volume, inspect, read_volume
from scans import CENTRE, DICOM, HEADER, WIDTH, needs, real_scan
from surface.recorded import assert_keys


@pytest.fixture(scope="module")
def phantoms(tmp_path_factory):
    write_phantoms(folder := tmp_path_factory.mktemp("phantoms"), 20)
    return folder


@needs(DICOM)
@pytest.mark.parametrize("suffix", ["dicom", ".mhd", ".nii.gz"])
def test_the_box_lands_on_a_real_nodule_however_the_scan_is_stored(tmp_path, suffix):
    values, grid = read_volume(real_scan(tmp_path, suffix))
    nodules = Nodules.of(np.array([[*CENTRE, WIDTH]]), grid)
    assert (np.rint(nodules.centres[0]).tolist(), values[7, 367, 316]) == ([316, 367, 7], 91)
    left, top, right, bottom = np.rint(nodules.boxes(7, 0.6, 8)[0]).astype(int)
    assert (right - left, bottom - top) == pytest.approx([0.6 * WIDTH / 0.703125] * 2, abs=1)
    assert values[7, top:bottom, left:right].mean() > -100 > -500 > values[7, top - 30 : bottom - 30, left:right].mean()


def test_the_three_modes_and_the_window():
    values = np.array([-2000, 400, -300, 3000]).reshape(4, 1, 1)
    channels = [
        image_of(values, z, mode)[0, 0].tolist() for z, mode in [(2, "2d"), (0, "mip"), (1, "2.5d"), (0, "2.5d")]
    ]
    assert channels == [[128] * 3, [255] * 3, [0, 255, 128], [0, 0, 255]]


def test_boxes_are_clamped_and_negatives_keep_clear_of_nodules():
    grid = Grid(np.array([100, 100, 30]), np.zeros(3), np.diag([0.5, 1, 2]))
    nodules = Nodules.of(np.array([[10, 10, 20, 10], [30, 30, 40.9, 3.0]]), grid)
    assert nodules.sides(0.6, 4).tolist() == [[12, 6], [4, 4]]
    assert [len(nodules.boxes(z, 1, 4)) for z in (7, 8, 12, 13, 20, 21)] == [0, 1, 1, 0, 1, 1]
    none, few, every = (set(nodules.chosen_slices(30, n, np.random.default_rng(0))) for n in (0, 3, 99))
    assert (none, len(few), few < every) == ({9, 10, 11, 20}, 7, True)
    assert set(range(30)) - every == {7, 8, 12, 13, 19, 21, 22}


def test_labels_lie_on_the_nodules_and_slices_are_prepared_once(phantoms, tmp_path):
    collection = open_collection(phantoms)
    assert {inspect(path).axes[0, 0] > 0 for path in collection.paths.values()} == {True, False}
    prepared = [prepare(collection, scan, "2d", 2) for scan in collection.paths]
    counts = link_dataset(tmp_path, "train", prepared, 1, 7.5)
    assert (counts["negative_slices"] > 20, 0.2 < counts["clamped"] < 0.8) == (True, True)
    brightness = []
    for label in (tmp_path / "labels/train").iterdir():
        image = np.asarray(PIL.Image.open(tmp_path / "images/train" / f"{label.stem}.png"))
        brightness += [
            image[int(64 * float(row.split()[2])), int(64 * float(row.split()[1])), 0]
            for row in label.read_text().splitlines()
        ]
    assert (len(brightness) >= counts["positive_slices"] > 50, min(brightness) > 60) == (True, True)
    assert prepare(collection._replace(paths={}), prepared[0].name, "2d", 2) == prepared[0]


def test_boxes_merge_within_three_slices_at_a_tenth_overlap():
    def candidates(shift, z):
        return detection.merged(np.array([[shift, 0, shift + 10, 10, 0.25, z], [0, 0, 10, 10, 0.75, 0]])).tolist()

    assert candidates(8, 3) == [[6.5, 4.5, 0.75, 0.75]]
    assert len(candidates(8.3, 0)) == len(candidates(0, 4)) == 2
    many = detection.merged(np.array([[0, 0, 1, 1, n / 1000, 10 * n] for n in range(1, 201)]))
    assert many[:, 3].tolist() == [n / 1000 for n in range(200, 50, -1)]


def blobs(images):
    """A detector without training: bright discs, likelier the less they are cut by the edge or moved in depth."""
    found = []
    for image in images:
        parts = ndimage.find_objects(ndimage.label(image[..., 1] > 128)[0])
        sureness = [1 / (2 + abs(np.diff(image[part].astype(float))).mean() / 50) for part in parts]
        found.append(
            np.reshape(
                [(x.start, y.start, x.stop, y.stop, p) for (y, x), p in zip(parts, sureness, strict=True)], (-1, 5)
            )
        )
    return found


def test_every_slice_is_searched_and_candidates_are_in_world_millimetres():
    values = np.full((70, 8, 8), -1000)
    values[0, 1, 2] = values[69, 5, 6] = 0
    volume = Volume(values, Grid(np.array([8, 8, 70]), np.array([100.0, 200, 300]), np.diag([0.5, 0.5, 2])))
    assert detection.detect(blobs, volume, "2d")[:, :3].tolist() == [[101, 200.5, 300], [103, 202.5, 438]]


def cut(path, by=100):
    path.write_bytes(path.read_bytes()[:-by])


def swap(one, other):
    content = one.read_bytes()
    one.write_bytes(other.read_bytes())
    other.write_bytes(content)


def add_line(path, line):
    path.write_text(f"{path.read_text()}{line}\n")


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda data: cut(data / "subset3/synthetic-0013.raw"), "synthetic-0013.raw is truncated"),
        (lambda data: (data / "subset3/synthetic-0013.raw").unlink(), "synthetic-0013.raw, which is missing"),
        (
            lambda data: shutil.copy(data / "subset3/synthetic-0003.mhd", data / "subset4"),
            "twice: as .*subset3.*subset4",
        ),
        (lambda data: add_line(data / "annotations.csv", "stranger,0,0,0,5"), "has a nodule in stranger"),
        (lambda data: add_line(data / "annotations.csv", "synthetic-0001,0,0,999,5"), "is outside"),
        (lambda data: add_line(data / "seriesuids.csv", "absent"), "absent, which is in no subset"),
        (lambda data: (data / "annotations_excluded.csv").write_text(f"{HEADER}1,0,0,0,-1"), "No id in annotations_ex"),
        (lambda data: swap(data / "annotations.csv", data / "annotations_excluded.csv"), "Is it swapped with"),
        (lambda data: shutil.rmtree(data / "subset9"), "lacks LUNA16's folders subset9"),
    ],
)
def test_faulty_data_is_named_before_training(phantoms, tmp_path, spoil, message):
    Config(data := shutil.copytree(phantoms, tmp_path / "data"))
    spoil(data)
    with pytest.raises(perdure.BadInput, match=message):
        Config(data)


@pytest.mark.parametrize("rescale", [lambda hu: (hu + 1200) / 1600, lambda hu: hu / hu.std(), lambda hu: hu + 1024])
def test_a_volume_that_is_not_in_hounsfield_units_is_refused(phantoms, tmp_path, rescale):
    values = read_volume(phantoms / "subset0/synthetic-0000.mhd").values.astype(np.float32)
    sitk.WriteImage(sitk.GetImageFromArray(rescale(values)), tmp_path / "a.nii")
    with pytest.raises(perdure.BadInput, match="Hounsfield units: its values are from"):
        read_volume(tmp_path / "a.nii")


@pytest.mark.parametrize(("name", "packed"), [("a.mha", False), ("a.mha", True), ("a.nii", False), ("a.nii.gz", True)])
def test_a_truncated_volume_is_named(phantoms, tmp_path, name, packed):
    sitk.WriteImage(sitk.ReadImage(phantoms / "subset0/synthetic-0000.mhd"), tmp_path / name, packed)
    assert inspect(tmp_path / name).size.tolist() == [64, 64, 20]
    cut(tmp_path / name)
    with pytest.raises(perdure.BadInput, match="truncated"):
        inspect(tmp_path / name)


@needs(DICOM)
@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda file: file.unlink(), "has a gap: .* are 5 mm apart"),
        (lambda file: shutil.copy(file, file.with_name("copy.dcm")), "repeated slice"),
        (cut, "truncated"),
    ],
)
def test_a_faulty_dicom_series_is_named(tmp_path, spoil, message):
    series = shutil.copytree(DICOM, tmp_path / "series", copy_function=shutil.copyfile)
    series.chmod(0o755)
    spoil(sorted(series.iterdir())[5])
    with pytest.raises(perdure.BadInput, match=message):
        inspect(series)


def test_a_folder_of_real_scans_is_never_filled_with_phantoms(phantoms, tmp_path):
    (shutil.copytree(phantoms, tmp_path / "data") / "SYNTHETIC.txt").unlink()
    with pytest.raises(ValueError, match="does not contain exactly 20 synthetic scans"):
        Config(tmp_path / "data", phantoms=20)


def test_epochs_fall_back_to_the_newest_whole_one_and_keep_the_best(tmp_path):
    epochs = Epochs(tmp_path)
    for number, fitness in enumerate([0.1, 0.5, 0.2, 0.3, 0.6], 1):
        epochs.add(b"weights %d" % number, {FITNESS: fitness})
    assert (Epochs(tmp_path).best_epoch, [int(file.stem) for file in sorted(tmp_path.glob("*.pt"))]) == (5, [2, 4, 5])
    cut(epochs.last, 1)
    epochs = Epochs(tmp_path)
    assert (len(epochs.rows), epochs.last.read_bytes(), epochs.best.read_bytes()) == (4, b"weights 4", b"weights 2")
    cut(epochs.best, 1)
    with pytest.raises(perdure.BadInput, match="Every checkpoint"):
        Epochs(tmp_path)


def test_the_study_is_pooled_only_when_all_its_folds_are_done(project, phantoms, monkeypatch):
    trained_on = []

    def fit(config, work, seed, device, resume, ended):
        trained_on.append({image.name.partition("_")[0] for image in (work / "images").glob("*/*.png")})
        ended(b"", {FITNESS: 0})

    monkeypatch.setattr(training, "require", lambda *modules: None)
    monkeypatch.setattr(training.yolo, "fit", fit)
    monkeypatch.setattr(training.yolo, "load_detector", lambda *arguments: blobs)
    settings = f'folds = 10\ngrid.mode = ["2d", "2.5d"]\nconfig = {{ data = "{phantoms}", epochs = 1 }}'
    project.write("c.toml", f'train = "perdure.recipes.nodules:train"\n{settings}')

    assert "Nothing has been run" in project.cli("nodules", "score", "c.toml", status=1).stderr
    project.inline(folds=range(9))
    partial = json.loads(project.cli("nodules", "score", "c.toml", "--json", status=1).stdout)["experiments"]["mode=2d"]
    assert (partial["cpm"], partial["missing_folds"], partial["partial"]["scans"]) == (None, [9], 18)

    runs = project.inline().runs
    tested = [set(read_scans(run.folder / "seriesuids.csv")) for run in runs]
    assert sorted(map(sorted, tested)) == sorted(sorted(set().union(*tested) - seen) for seen in trained_on)
    scored = json.loads(project.cli("nodules", "score", "c.toml", "--json").stdout)
    flat, deep = scored["experiments"].values()
    assert_keys("nodules score", scored)
    assert (flat["scans"], flat["found"] > 0.8 * flat["nodules"], flat["difference"]) == (20, True, None)
    assert (
        deep["difference"]["low"] < deep["cpm"] - flat["cpm"] == deep["difference"]["cpm"] < deep["difference"]["high"]
    )
    project.cli("report", "c.toml")
    assert "FROC over all folds, on synthetic scans" in next(project.root.rglob("report.html")).read_text()


def test_the_luna16_plan_is_shown_without_its_data_and_not_run(project):
    project.cli("init", "luna16")
    preview = project.cli("run", "luna16.toml", "--dry-run")
    header, *rows, total = (line.split() for line in preview.stdout.splitlines())
    assert (header[3:], total[0]) == (["mode", "r_sample", "w_min_px", "negatives", "model"], "150")
    assert ["mip", "1.0", "8.0", "4", "yolo11n.pt"] in [row[3:] for row in rows]
    assert preview.stderr.count('this would be an error: "data" is luna16, which does not exist') == 1
    project.edit("luna16.toml", "gpus = 1", "gpus = 0")
    assert "which does not exist" in project.cli("run", "luna16.toml", status=2).stderr
    assert not (project.root / "runs").exists()


def test_the_examples_plan(project, phantoms):
    (project.root / "luna16").symlink_to(phantoms)
    for example, runs in [("phantoms", 20), ("luna16", 150)]:
        project.cli("init", example)
        assert f"{runs} runs to train" in project.cli("run", f"{example}.toml", "--dry-run").stdout
