"""The user's own images: every mode and depth keeps its contrast, and whatever is left out is counted."""

import struct
import zlib

import numpy as np
import pytest
from PIL import Image, features

import perdure
from perdure.recipes import classify
from perdure.recipes.caches import cache_folder, stamp_of
from perdure.recipes.classify import decoded
from perdure.recipes.classify.data import load_data
from perdure.recipes.classify.images import read_image


def noise(shape, top=256, dtype="u1", seed=0):
    return np.random.default_rng(seed).integers(0, top, shape).astype(dtype)


def loaded(data, **config):
    return load_data(classify.Config(data=str(data), **config), None, None)


def counts(data):
    return {notice.result: notice.number for notice in data.notices if notice.result}


def save(path, image, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    (Image.fromarray(image) if isinstance(image, np.ndarray) else image).save(path, **options)


def two_classes(folder, count=2):
    for number in range(2 * count):
        save(folder / "ab"[number % 2] / f"{number}.png", noise((4, 6), seed=number))
    return folder


def left_or_right(folder, encode, suffix):
    """Two classes, bright on the left or on the right, from 0 to 1 before `encode`."""
    for number in range(40):
        image, label = np.random.default_rng(number).uniform(0, 0.2, (8, 8)), number % 2
        image[:, 4 * label : 4 * label + 4] += 0.7
        save(folder / str(label) / f"{number}{suffix}", encode(image))


def trained(project, data):
    config = {"data": data, "epochs": 5, "batch_size": 8, "val_fraction": 0.25}
    return project.configured('train = "perdure.recipes.classify:train"', config).done_inline()


# Pillow cannot write colour in 16 bits, so these follow the formats' specifications.


def png(values):
    def chunk(name, content):
        return struct.pack(">I", len(content)) + name + content + struct.pack(">I", zlib.crc32(name + content))

    height, width, channels = values.shape
    rows = values.astype(">u2").view("u1").reshape(height, -1)
    filtered = np.hstack([np.full((height, 1), 2, "u1"), np.diff(rows, axis=0, prepend=np.uint8(0))])
    header = struct.pack(">IIBBBBB", width, height, 16, {1: 0, 2: 4, 3: 2, 4: 6}[channels], 0, 0, 0)
    chunks = chunk(b"IHDR", header), chunk(b"IDAT", zlib.compress(filtered.tobytes())), chunk(b"IEND", b"")
    return b"\x89PNG\r\n\x1a\n" + b"".join(chunks)


def tiff(values, order, *, packed=False, planar=False, photometric=None, extra=None, orientation=1):
    height, width, channels = values.shape
    values = values.astype(values.dtype.newbyteorder(order))
    strips = [part.tobytes() for part in (values.transpose(2, 0, 1) if planar else [values])]
    strips = [zlib.compress(strip) for strip in strips] if packed else strips
    sizes = [len(strip) for strip in strips]
    tags = {256: [width], 257: [height], 258: [8 * values.itemsize] * channels, 259: [8 if packed else 1]}
    tags |= {262: [photometric or (1 if channels == 1 else 2)], 273: np.cumsum([8, *sizes[:-1]]).tolist()}
    tags |= {274: [orientation], 277: [channels], 278: [height], 279: sizes, 284: [1 + planar]}
    tags |= ({338: [extra]} if extra else {}) | {339: [1 + "uif".index(values.dtype.kind)] * channels}
    body, entries = b"".join(strips), b""
    for tag, numbers in tags.items():
        content = struct.pack(f"{order}{len(numbers)}H", *numbers).ljust(4, b"\0")
        if len(content) > 4:
            content, body = struct.pack(f"{order}I", 8 + len(body)), body + content
        entries += struct.pack(f"{order}HHI", tag, 3, len(numbers)) + content
    start = (b"II" if order == "<" else b"MM") + struct.pack(f"{order}HI", 42, 8 + len(body))
    return start + body + struct.pack(f"{order}H", len(tags)) + entries + bytes(4)


def read(tmp_path, content):
    (tmp_path / "image").write_bytes(content)
    return read_image(tmp_path / "image", None)


def as_rgb(values):
    return values[..., :3] if values.shape[2] >= 3 else values[..., [0, 0, 0]]


@pytest.mark.parametrize("channels", [1, 2, 3, 4])
def test_a_16_bit_png_gives_its_values(tmp_path, channels):
    values = noise((5, 7, channels), 65_536, "u2")
    assert np.array_equal(read(tmp_path, png(values)).pixels, as_rgb(values))


@pytest.mark.parametrize("order", "<>")
@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize(
    ("dtype", "channels", "extra"),
    [*((dtype, 1, None) for dtype in ("u2", "i2", "i4", "f4")), ("u2", 3, None), ("u2", 4, 1), ("u2", 4, 2)],
)
def test_a_deep_tiff_gives_its_values(tmp_path, order, packed, dtype, channels, extra):
    values = noise((5, 7, channels), 65_536, "i4")
    values = (values if dtype == "u2" else values - 32_768).astype(dtype)
    assert np.array_equal(read(tmp_path, tiff(values, order, packed=packed, extra=extra)).pixels, as_rgb(values))


def test_rarer_deep_files_give_their_values(tmp_path):
    colour, wide = noise((5, 7, 3), 4096, "u2"), noise((5, 7, 1), 1 << 32, "u4")
    cmyk = np.dstack([65_535 - colour, np.zeros((5, 7), "u2")])
    for content, values in [
        (tiff(colour, "<", planar=True), colour),
        (tiff(colour, ">", planar=True), colour),
        (tiff(colour, "<", orientation=3), colour[::-1, ::-1]),
        (tiff(cmyk, "<", photometric=5), colour),
        (tiff(wide, "<"), as_rgb(wide)),
        (b"P6 7 5 4095\n" + colour.astype(">u2").tobytes(), colour),
        (b"P5 7 5 65535\n" + colour[..., 0].astype(">u2").tobytes(), as_rgb(colour[..., :1])),
    ]:
        assert np.array_equal(read(tmp_path, content).pixels, values)


def test_deep_files_that_pillow_reads_in_8_bits_are_counted(tmp_path):
    values = noise((4, 6, 3), 65_536, "u2")
    (two_classes(tmp_path) / "a" / "planes.tif").write_bytes(tiff(values, "<", packed=True, planar=True))
    (tmp_path / "a" / "text.ppm").write_text("P3 6 4 65535\n" + " ".join(map(str, values.ravel())))
    assert counts(loaded(tmp_path)) == {"top_8_bits_only": 2}


@pytest.mark.parametrize(
    ("encode", "suffix"),
    [
        (lambda image: (image * 255).astype("u2"), ".png"),
        (lambda image: (image * 100 + 30_000).astype("u2"), ".png"),
        (lambda image: (image * 100 - 1000).astype("i4"), ".tif"),
        (lambda image: image.astype("f4"), ".tif"),
        (lambda image: np.dstack([np.zeros((8, 8, 3)), image * 255]).astype("u1"), ".png"),
    ],
    ids=["dim", "offset", "negative", "floats", "alpha only"],
)
def test_images_that_8_bit_rgb_would_flatten_are_learnt(project, encode, suffix):
    left_or_right(project.root / "images", encode, suffix)
    assert np.ptp(loaded(project.root / "images", image_size=4).train.images) > 0.5
    assert trained(project, "images").results["val/accuracy"] == 1


def test_one_depth_shares_the_range_of_its_training_images(tmp_path):
    ramp = np.array([[0, 1], [2, 4]])
    save(tmp_path / "train/a/0.png", (ramp * 51).astype("u1"))
    save(tmp_path / "train/a/1.png", (100 + ramp * 25).astype("u2"))
    save(tmp_path / "train/b/2.png", (100 + ramp * 50).astype("u2"))
    save(tmp_path / "test/b/3.png", (100 + ramp * 100).astype("u2"))
    data = loaded(tmp_path)
    assert data.train.images[:, 0] == pytest.approx(np.array([ramp / 5, ramp / 8, ramp / 4]))
    assert data.test.images[0, 0] == pytest.approx(ramp / 2)
    assert "3 uint16 images, 100 becomes 0 and 300 becomes 1" in data.notices[-1].text


@pytest.mark.parametrize("size", [None, 5])
def test_8_bit_images_are_the_bytes_of_pillows_rgb(tmp_path, size):
    colour = Image.fromarray(noise((8, 8, 4)))
    for mode in ("1", "L", "LA", "P", "PA", "RGB", "RGBA", "CMYK", "LAB"):
        save(tmp_path / "a" / f"{mode}.tif", colour.convert(mode))
    for mode, clear in [("1", 0), ("L", 3), ("P", 3), ("P", bytes(range(256))), ("RGB", (1, 2, 3))]:
        save(tmp_path / "b" / f"{mode}{type(clear).__name__}.png", colour.convert(mode), transparency=clear)
    for suffix in ("bmp", "gif", "jpg", "ppm", "webp"):
        save(tmp_path / "b" / f"plain.{suffix}", colour.convert("RGB"))
    expected = []
    for path in sorted(tmp_path.glob("[ab]/*")):
        with Image.open(path) as image:
            image.info.pop("transparency", None)
            expected.append(image.convert("RGB").resize((size or 8, size or 8), Image.Resampling.BILINEAR))
    data = loaded(tmp_path, image_size=size)
    assert (data.train.images.dtype, data.notices) == (np.uint8, [])
    assert np.array_equal(data.train.images.transpose(0, 2, 3, 1), np.array(expected))


@pytest.mark.parametrize("suffix", ["jfif", "JPE", "avif", "jp2", "tga", "pcx", "pbm"])
def test_every_format_that_pillow_reads_is_used(tmp_path, suffix):
    if suffix == "avif" and "avif" not in features.get_supported_modules():
        pytest.skip("this Pillow has no AVIF")
    save(two_classes(tmp_path) / "b" / f"other.{suffix}", noise((4, 6)))
    data = loaded(tmp_path)
    assert (data.train.labels.tolist(), counts(data)) == ([0, 0, 1, 1, 1], {})


def test_whatever_is_left_out_is_counted_also_from_the_cache(project, capfd):
    folder = two_classes(project.root / "images/train", 4).parent
    for name in ("train/a/.DS_Store", "train/a/._0.png", "train/a/Thumbs.db", "README.md"):
        (folder / name).touch()
    assert loaded(folder).notices == []

    for name in ("train/a/scan.dcm", "train/a/scan.h5", "train/b/paper.pdf", "train/b/no-suffix"):
        (folder / name).touch()
    for name in ("train/loose.png", "train/__background__/0.png", "train/a/.hidden.png", "testing/a/0.png"):
        save(folder / name, noise((4, 6)))
    save(folder / "train/a/pages.tif", noise((4, 6)), save_all=True, append_images=[Image.new("L", (6, 4))])
    save(folder / "train/b/flat.png", Image.new("L", (6, 4), 7))
    expected = {"skipped_files": 8, "first_frame_only": 1, "blank_images": 1}
    assert counts(loaded(folder)) == expected
    assert trained(project, "images").results.items() >= expected.items()
    assert "or not images: 8 (testing/a/0.png, " in capfd.readouterr().out


def test_what_an_earlier_reader_cached_is_not_used(tmp_path):
    left_or_right(tmp_path, lambda image: (image * 255).astype("u2"), ".png")
    (old := cache_folder("classify") / f"folders-None-v1-{stamp_of(sorted(tmp_path.glob('*/*.png')))}").mkdir(
        parents=True
    )
    np.save(old / "x.npy", np.zeros((40, 1, 8, 8), "u1"))
    np.save(old / "y.npy", np.arange(40) // 20)
    assert loaded(tmp_path).train.images.max() == 1


@pytest.mark.parametrize(
    ("spoil", "said"),
    [
        (lambda folder: save(folder / "a/x.tif", np.full((4, 6), np.nan, "f4")), "x.tif cannot be read.*NaN"),
        (lambda folder: (folder / "a/x.png").write_bytes(png(noise((4, 6, 3)))[:-40]), "x.png cannot be read"),
        (lambda folder: (folder / "a/x.jfif").write_text("text"), "x.jfif cannot be read"),
        (lambda folder: (folder / "a/again").symlink_to(folder / "a"), "again is a link to a folder that contains it"),
        (
            lambda folder: [save(path, Image.new("L", (6, 4))) for path in folder.glob("*/*")],
            "are identical once decoded",
        ),
    ],
)
def test_a_folder_that_cannot_be_trained_on_is_refused(tmp_path, spoil, said):
    spoil(two_classes(tmp_path))
    with pytest.raises(perdure.BadInput, match=said):
        loaded(tmp_path)


def test_the_limit_counts_four_bytes_for_a_deep_value(tmp_path, monkeypatch):
    monkeypatch.setattr(decoded, "MAX_BYTES", 1000)
    loaded(two_classes(tmp_path))
    save(tmp_path / "b/deep.png", noise((4, 6), dtype="u2"))
    with pytest.raises(perdure.BadInput, match="which is the limit"):
        loaded(tmp_path)


X, Y = noise((12, 5, 5)), np.arange(12) % 3


@pytest.mark.parametrize("names", ["{}_images {}_labels", "X_{} y_{}"])
def test_an_npz_files_validation_images_join_training(tmp_path, names):
    arrays = {}
    for split, rows in {"train": slice(6), "val": slice(6, 9), "test": slice(9, 12)}.items():
        arrays |= dict(zip(names.format(split, split).split(), (X[rows], Y[rows, None]), strict=True))
    np.savez(tmp_path / "d.npz", **arrays)
    data = loaded(tmp_path / "d.npz")
    assert np.array_equal(data.train.images[:, 0], X[:9])
    assert np.array_equal(data.test.images[:, 0], X[9:])
    assert data.train.labels.tolist() == Y[:9].tolist()
    (notice,) = data.notices
    assert "is added to" in notice.text


def test_bytes_and_floats_from_0_to_1_join_on_one_scale(tmp_path):
    np.savez(tmp_path / "d.npz", x_train=X[:6], y_train=Y[:6], x_val=X[6:] / 255, y_val=Y[6:])
    assert loaded(tmp_path / "d.npz").train.images[:, 0] == pytest.approx(X / 255)


def test_an_npz_files_unused_arrays_are_named(tmp_path):
    np.savez(tmp_path / "d.npz", x=X, y=Y, x_val=X[:3], y_val=Y[:3], x_test=X[:3])
    data = loaded(tmp_path / "d.npz")
    assert (len(data.train.labels), data.test, counts(data)) == (12, None, {"skipped_arrays": 3})
    assert "(x_val, y_val, x_test)" in data.notices[0].text


@pytest.mark.parametrize(
    ("x", "y", "said"),
    [(X[:, :4], Y, "differ in shape"), (X.astype(int), Y, "same type"), (X, Y.astype(str), "names as labels")],
)
@pytest.mark.parametrize("split", ["val", "test"])
def test_an_npz_file_whose_splits_disagree_is_refused(tmp_path, split, x, y, said):
    np.savez(tmp_path / "d.npz", x_train=X, y_train=Y, **{f"x_{split}": x, f"y_{split}": y})
    with pytest.raises(perdure.BadInput, match=said):
        loaded(tmp_path / "d.npz")
