"""`log_media`: what each value becomes, and that each is there once whatever happens to the run."""

import io
import json
import shutil

import numpy as np
import pytest
import torch
from matplotlib.figure import Figure
from PIL import Image

import perdure
from harness import DAMAGE, Project, bits, shown
from perdure.training.media import entries
from perdure.training.media.entries import entries_of

NAN, INF = float("nan"), float("inf")
LOGGED = [
    (0, "first"),
    *((step, name) for step in range(2, 13, 2) for name in ("val/sample", "note", "loss")),
    (12, "last"),
]


def pixels(value):
    return np.asarray(Image.open(io.BytesIO(entries_of({"x": value}, {})["x"].png)))


def places(run):
    return [(each["step"], each["name"]) for each in run.media()]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("value", "expected"),
    [
        (np.array([[0, 7, 200]], np.uint8), [[0, 7, 200]]),
        (torch.tensor([[0, 7, 200]]), [[0, 7, 200]]),
        (torch.tensor([[True, False]]), [[255, 0]]),
        (torch.tensor([[0.25, 0.75]], dtype=torch.bfloat16, requires_grad=True), [[64, 191]]),
        (torch.tensor([[-1, -0.5, 1, NAN, INF, -INF]]), [[0, 64, 255, 0, 255, 0]]),
        (np.array([[-1e308, 1e308]]), [[0, 255]]),
        (np.array([[NAN, NAN]]), [[0, 0]]),
        (np.array([[5.0, 5.0]]), [[255, 255]]),
        (np.array([[[-1, 1, 1, 0.2]], [[1, 1, -1, 1]]]), [[[0, 255, 255, 51]], [[255, 255, 0, 255]]]),
        (torch.tensor([[[1.0, 0]], [[0, 1]], [[0, 0]]]), [[[255, 0, 0], [0, 255, 0]]]),
        (torch.ones(3, 1, 1, 1), [[255, 0, 0, 255], [0] * 4, [0] * 4, [255, 0, 0, 0]]),
        (Image.new("CMYK", (1, 1), (0, 255, 255, 0)), [[[255, 0, 0]]]),
        (Image.new("LA", (1, 1), (9, 70)), [[[9, 9, 9, 70]]]),
        (Image.fromarray(np.array([[1000, 2000, 5000]], np.uint16)), [[0, 64, 255]]),
    ],
)
def test_an_image_has_the_pixels_that_one_would_expect(value, expected):
    assert pixels(value).tolist() == expected


def test_shapes_and_figures():
    assert pixels(torch.zeros(3, 8, 4)).shape == (8, 4, 3)
    assert pixels(np.zeros((3, 8, 4))).shape == (3, 8, 4)
    assert pixels(np.zeros((3, 8, 9))).shape == pixels(torch.zeros(8, 9, 3)).shape == (8, 9, 3)
    assert pixels(np.zeros((6, 8, 9, 3))).shape == (18, 31, 3)
    assert pixels(Figure((2, 1), dpi=50)).shape[:2] == (50, 100)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("value", "count"),
    [
        ([1, 2.5, torch.ones((), requires_grad=True), np.float32(3), NAN, INF], 4),
        (torch.arange(2**20 + 5).bfloat16(), 2**20 + 5),
        (np.array([1e308, -1e308]), 2),
        (np.array([1e20, 1e20]), 2),
        (np.array([1, 1 + 2e-16, 1]), 3),
        (np.array([0, 5e-324]), 2),
        (torch.tensor([True, False]), 2),
        ([NAN], 0),
        ([], 0),
    ],
)
def test_a_histogram_counts_each_finite_value(value, count):
    fields = entries_of({"x": value}, {})["x"].fields
    assert sum(fields["counts"]) == count
    assert 0 < fields["high"] - fields["low"] < INF


@pytest.mark.parametrize(
    ("values", "fix"),
    [
        ({"x": 1.5}, "Use log for numbers"),
        ({"x": torch.tensor(1.0)}, "Use log for numbers"),
        ({"x": torch.zeros(8, 9, 9)}, r"x\[:, None\]"),
        ({"x": torch.zeros(0, 3, 9, 9)}, "no pixels"),
        ({"x": torch.zeros(()).expand(10**5, 10**5)}, "flatten"),
        ({"x": torch.zeros(()).expand(10**5, 3, 32, 32)}, "fewer or smaller"),
        ({"x": Figure((100, 100))}, "figsize"),
        ({"x": Figure().add_subplot()}, r"its \.figure"),
        ({"x": torch.eye(3).to_sparse()}, "to_dense"),
        ({"x": torch.zeros(3, dtype=torch.complex64)}, "abs"),
        ({"x": np.array(["a"])}, "a str for text"),
        ({"x": [torch.zeros(3, 4, 4)]}, "torch.stack"),
        ({"x": None}, "Pass a str"),
        ({"x": "a" * 100_001}, "100,000"),
        ({"a\0": ""}, "printable"),
        ({3: ""}, "printable"),
        (dict.fromkeys(map(str, range(2001)), ""), "2,000"),
    ],
)
def test_bad_input_names_its_fix(values, fix):
    with pytest.raises(perdure.BadInput, match=fix):
        entries_of(values, {})


def test_the_limit_on_bytes_is_for_all_calls_of_a_step(monkeypatch):
    monkeypatch.setattr(entries, "MAX_BYTES", 10)
    before = entries_of({"a": "123456"}, {})
    entries_of({"a": "1234567"}, before)
    with pytest.raises(perdure.BadInput, match='With "b"'):
        entries_of({"b": "123456"}, before)


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    return Project(tmp_path_factory.mktemp("whole")).with_media().done_inline()


def test_media_change_no_bit_and_are_read_back_as_they_were_logged(project, whole):
    without = project.with_media("config.media = false").done_inline()
    assert (bits(whole), whole.warnings, places(whole)) == (bits(without), [], LOGGED)
    assert (without.media(), list(project.root.glob("runs/**/*media*.jsonl"))) == ([], [])
    *_, image, note, histogram, _ = whole.media()
    weight = whole.weights()["weight"].double().numpy()
    counts, edges = np.histogram(weight, 64)
    assert (histogram["counts"], histogram["edges"]) == (counts.tolist(), pytest.approx(edges))
    assert np.asarray(Image.open(image["path"])) == pytest.approx((weight - edges[0]) / np.ptp(edges) * 255, abs=0.51)
    assert note == {"step": 12, "name": "note", "kind": "text", "text": "<step> 12 of rank 0"}


def test_each_is_there_once_after_kills_and_verify_is_not_disturbed(project, whole):
    faults = {"setup": "SIGKILL", 3: "SIGKILL", 6: "nap", 7: "SIGKILL", 10: "raise", "after": "SIGKILL"}
    project.with_media("retries = 5").run(faults=faults)
    run = project.only()
    assert (run.attempts, run.warnings, bits(run), shown(run)) == (6, [], bits(whole), shown(whole))
    project.cli("verify", "c.toml")


def test_steps_that_are_done_otherwise_replace_their_media(project):
    project.with_media().killed_at(7, saved=4)
    before = shown(project.only())
    perdure.load(project.file).steer("default", {"lr": 0.5})
    after = shown(run := project.done_inline())
    assert (places(run), before[:7]) == (LOGGED, after[:7])
    assert before[7]["step"] == after[7]["step"] == 6
    assert before[7] != after[7]


def test_a_fork_has_its_parents_media_up_to_its_step_and_outlives_it(project, whole):
    campaign = project.with_media().inline()
    parent = campaign.runs[0]
    campaign.fork("default", {"lr": 0.5}, at=10, train=False)
    project.inline()
    (fork,) = [run for run in project.runs(all=True) if run.parent]
    shutil.rmtree(parent.folder.parent)
    assert (places(fork), shown(fork)[:16]) == (LOGGED, shown(whole)[:16])
    assert shown(fork)[16] != shown(whole)[16]


def test_a_replay_leaves_no_media_of_its_own(project, whole):
    project.with_media().inline()
    project.write("judge.py", "def evaluate(snapshot):\n    return {'score': 1.0}\n")
    project.edit("c.toml", "[checkpoints]", '[evaluate]\nfunction = "judge.py:evaluate"\nwindow = 0.25\n[checkpoints]')
    project.cli("eval", "c.toml", "--fill-missing")
    (replay,) = project.root.glob("runs/c/*/replays/*")
    assert (shown(project.only()), list(replay.rglob("*media*"))) == (shown(whole), [])


@pytest.mark.parametrize("damage", DAMAGE)
def test_lost_and_torn_files_break_no_resume_and_no_reader(project, whole, damage):
    project.with_media().inline(pause_after=8).resume("default")
    for path in (project.only().media()[1]["path"], *project.root.glob("runs/c/*/attempts/*/*media.jsonl")):
        DAMAGE[damage](path)
    run = project.done_inline()
    assert (bits(run), shown(run)[-7:]) == (bits(whole), shown(whole)[-7:])


def test_an_index_leads_to_nothing_outside_its_run(project):
    run = project.with_media().done_inline()
    outside = project.write("outside.png", "x")
    (run.media()[0]["path"].parent / f"{'0' * 32}.png").symlink_to(outside)
    images = [{"kind": "image", "file": file, "bytes": 1} for file in ("../../../../outside.png", str(outside))]
    images.append({"kind": "image", "file": f"{'0' * 32}.png", "bytes": len(str(outside))})
    others = [{"kind": "text", "text": 3}, {"kind": "histogram", "low": 0.0, "high": NAN, "counts": [1]}, {"step": "a"}]
    with (run.folder.parent / "attempts/0001/media.jsonl").open("a") as file:
        for number, line in enumerate(images + others):
            print(json.dumps({"step": 1, "name": str(number)} | line), file=file)
        file.write('[]\n{"step": 3, "na')
    assert places(run) == LOGGED


@pytest.mark.parametrize(
    "calls",
    [
        "run.log(epoch=epoch); run.log_media(note=str(epoch))",
        "run.log_media(note=str(epoch)); run.log(epoch=epoch)",
        "run.log_media(note=str(epoch))",
        "run.log_media(note=str(epoch), step=epoch)",
    ],
)
def test_a_function_with_no_loop_that_resumes_by_itself_has_each_once(project, calls):
    source = f"""
        def train(run):
            for epoch in range(3 if (run.folder / "happened-4").exists() else 1, 6):
                {calls}
                happen(epoch, run)
        """
    project.function(source).run(faults={4: "SIGKILL"})
    run = project.only()
    assert (run.attempts, run.warnings) == (2, [])
    assert [(each["step"], each["text"]) for each in run.media()] == [(epoch, str(epoch)) for epoch in range(1, 6)]


def test_a_name_that_repeats_in_a_step_keeps_its_last_value_with_a_warning(project):
    source = """
        def train(run):
            for step in run.steps(1):
                run.log_media(note="a")
                run.log_media(note="b")
        """
    run = project.function(source).done_inline()
    assert [each["text"] for each in run.media()] == ["b"]
    assert '"note" was logged more than once' in run.warnings[0]


@pytest.mark.services
def test_only_rank_0_logs(project):
    project.with_media("resources.processes = 2").run()
    run = project.only()
    assert places(run) == LOGGED
    assert not any("rank 1" in each.get("text", "") for each in run.media())
