"""The real client, against a Hub on loopback."""

import hashlib
import json
import re
import shutil
import signal
import time

import pytest
from hypothesis import given
from hypothesis import strategies as st
from studies import history

import perdure
from harness import bits, shown, until
from hub import READER, REPO, WRITER, Hub, Refusal
from perdure.mirror.branches import budget_delay

MIRROR = f'mirror.hub = "{REPO}"\nmirror.commits_per_hour = 100000\n'


@pytest.fixture
def hub(monkeypatch, tmp_path):
    hub = Hub()
    variables = {"HF_ENDPOINT": hub.address, "HF_TOKEN": WRITER, "HF_HOME": tmp_path / "home", "NO_PROXY": "127.0.0.1"}
    for name, value in (variables | {"HF_HUB_DISABLE_XET": 1, "HF_HUB_DOWNLOAD_TIMEOUT": 2}).items():
        monkeypatch.setenv(name, str(value))
    yield hub
    hub.close()


def lose_machine(project):
    shutil.rmtree(project.root / "runs")
    project.trained()


def failing(status, *kinds, times=10**6, **headers):
    left = dict.fromkeys(kinds, times)

    def trouble(kind):
        if left.get(kind, 0) > 0:
            left[kind] -= 1
            raise Refusal(status, **headers)

    return trouble


def assert_no_secret(project, *outputs):
    stored = [path.read_bytes() for path in project.root.rglob("*") if path.is_file()]
    assert not any(b"Secret" in content for content in [*stored, *(output.encode() for output in outputs)])


@pytest.mark.services
def test_a_campaign_whose_machine_vanished_resumes_elsewhere_with_the_same_bits(project, hub):
    driver = project.judged("window = 0.5", top=MIRROR).start(faults={9: "gate", 42: "gate"})
    project.at(9)
    until(lambda: 8 in hub.steps())
    perdure.load(project.file).steer("default", {"lr": 0.02}, wait=0)
    project.release(9)
    project.at(42)
    until(lambda: 40 in hub.steps())
    driver.kill()
    step = project.only().changes[0]["step"]
    lose_machine(project)

    assert "pulled      default  at step 40" in project.run().stderr
    assert [step for _, step in project.trained()] == [*range(41, 66)]
    alone = project.judged("window = 0.5").inline(dir=project.root / "alone", pause_after=step - 1)
    alone.steer("default", {"lr": 0.02})
    alone.resume("default")
    run, (expected,) = project.only(), project.inline(dir=project.root / "alone")
    assert (bits(run), run.episodes()) == (bits(expected), expected.episodes())
    (tree,) = hub.runs().values()
    assert (hub.private, len(hub.steps()), hub.steps()[-1], [name for name in tree if "window" in name]) == (
        True,
        2,
        65,
        [],
    )
    assert all(text in tree["README.md"].decode() for text in ('"lr": 0.01', run.digest, '"step": 65', '"score"'))
    assert_no_secret(project, driver.output)


def test_a_search_is_decided_the_same_from_what_the_hub_has(project, hub):
    search = "search = { trials = 5, sampler = 'sobol', rungs = [3], space.lr = { low = 0.001, high = 0.1 } }"
    before = history(project.f(f"{MIRROR}\nconfig.steps = 6\n{search}").inline())
    lose_machine(project)
    assert (history(project.inline()), project.trained()) == (before, [])
    assert {run.state for run in project.runs()} == {"done", "pruned"}


def test_pull_restores_finished_runs_their_forks_and_their_output(project, hub):
    campaign = project.judged(top=MIRROR).inline()
    (campaign.runs[0].folder / "notes.txt").write_text("kept")
    campaign.fork("default", {"lr": 0.5}, at=20, train=False)
    shutil.rmtree(project.root / "runs/c/mirror")
    assert "2 runs added" in project.cli("push", "c.toml", "--squash").stderr
    assert [len(commits) for commits in hub.branches.values()] == [1, 1, 1]
    before = project.runs(all=True)
    expected = bits(before[0]), before[0].episodes(), before[0].weights("best")["0.weight"].tolist()
    lose_machine(project)

    assert "Pulled 2 runs" in project.cli("pull", "c.toml").stderr
    run, fork = project.runs(all=True)
    assert (bits(run), run.episodes(), run.weights("best")["0.weight"].tolist()) == expected
    assert ((run.folder / "notes.txt").read_text(), fork.parent) == ("kept", before[1].parent)
    assert project.inline().complete
    assert project.trained()[0] == (fork.id, 1)


@pytest.mark.services
def test_errors_a_lost_answer_and_a_lost_branch_only_delay_the_upload(project, hub, straight):
    hub.before = failing(429, "commit", times=1, RateLimit='"api";r=0;t=3')
    hub.after = failing(500, "branch", "lfs", "commit", times=1)
    times, note = [], hub.before
    hub.before = lambda kind: (times.append(time.monotonic()) if kind == "commit" else None, note(kind))
    assert project.f(MIRROR + "mirror.strict = true").inline().complete
    assert (bits(project.only()), hub.steps()[-1]) == (straight(), 65)
    assert times[1] - times[0] >= 3, "it waits as long as it is told to"
    del hub.branches[next(iter(hub.runs()))]
    assert project.inline().complete
    assert hub.steps() == [65]
    assert_no_secret(project)


@pytest.mark.services
def test_a_hub_that_hangs_holds_up_no_step_and_one_checkpoint_and_a_kill_loses_no_upload(project, hub, straight):
    hub.before = lambda kind: kind == "lfs" and hub.closing.wait(100)
    driver = project.f(MIRROR + 'mirror.wait = "1s"', every=1).start(faults={5: "gate", 60: "gate"})
    project.at(5)
    until(lambda: "lfs" in hub.requests)
    project.release(5)
    project.at(60)
    project.saved(59)
    folder = project.root / "runs/c"
    until(lambda: sum(path.stat().st_size > 15_000 for path in folder.rglob("*") if path.is_file()) <= 2 + 1 + 1)
    assert "not on the Hub yet" in project.cli("status", "c.toml").stdout
    driver.kill()

    assert "The Hub is behind on 1 run" in project.run().stderr
    assert (bits(project.only()), project.only().hub) == (straight(), {"step": None, "behind": True})
    project.edit("c.toml", "[checkpoints]", "mirror.strict = true\n[checkpoints]")
    project.run(status=1)
    hub.before = lambda kind: None
    project.cli("push", "c.toml")
    assert (hub.steps(), project.only().hub) == ([65], {"step": 65, "behind": False})
    assert not (folder / "mirror/hub/staging").exists()


@pytest.mark.services
def test_a_run_that_the_hub_never_takes_holds_up_no_other(project, hub, monkeypatch):
    commit, refused = hub._commit, []

    def all_but_the_first(branch, body):
        refused.append(branch)
        if branch == refused[0]:
            raise Refusal(413)
        return commit(branch, body)

    monkeypatch.setattr(hub, "_commit", all_but_the_first)
    project.f("seeds = [0, 1]").inline()
    project.f("seeds = [0, 1]\n" + MIRROR)
    assert "behind on 1 run: the server answered 413" in project.cli("push", "c.toml", status=1).stderr
    assert hub.steps() == [65]


def test_a_run_that_failed_before_it_saved_does_not_begin_again_while_the_hub_is_down(project, hub):
    project.f("retries = 0", every=1000).run(status=1, faults={7: "raise"})
    project.trained()
    hub.before = failing(500, "info")
    assert not project.f(MIRROR + 'mirror.wait = "0s"', every=1000).inline().complete
    assert project.trained() == []


def test_sigterm_leaves_the_last_checkpoint_on_the_hub_even_if_the_mirror_is_still_starting(project, hub):
    project.gate_start("perdure.mirror", "serve")
    driver = project.f(MIRROR, every=1000).start(faults={17: "gate", "pace": 0.02})
    project.at(17)
    project.at("start")
    for process in driver.family():
        process.send_signal(signal.SIGTERM)
    driver.signal_group(signal.SIGTERM)
    project.release("start")
    project.release(17)
    driver.wait(143)
    assert hub.steps() == [project.only().step]


@pytest.mark.parametrize("trouble", ["refs", "hang", "checksum", "missing", "path"])
def test_a_failed_download_never_restarts_training(project, hub, capsys, trouble):
    project.f(MIRROR).inline(pause_after=20).resume("default")
    (tree,) = hub.runs().values()
    (checkpoint,) = (name for name in tree if name.endswith("checkpoints/000000020.safetensors"))
    if trouble == "refs":
        hub.before = failing(500, "refs")
    elif trouble == "hang":
        hub.before = lambda kind: hub.closing.wait(100)
    elif trouble == "checksum":
        tree[checkpoint] += b"!"
    elif trouble == "missing":
        del tree[checkpoint]
    else:
        manifest = json.loads(tree["manifest.json"])
        manifest["files"]["../../../escaped"] = hashlib.sha256(b"x").hexdigest()
        tree |= {"manifest.json": json.dumps(manifest).encode(), "run/../../../escaped": b"x"}
    lose_machine(project)
    assert not project.inline().complete
    said = capsys.readouterr().err
    assert ("The Hub cannot be read" in said, "--no-pull" in said, project.trained()) == (True, True, [])
    assert sorted(path.name for path in (project.root / "runs/c").iterdir()) == ["mirror", "plan.json"]
    assert not list(project.root.parent.rglob("escaped"))
    assert_no_secret(project, said)


@pytest.mark.services
def test_another_training_of_a_run_replaces_nothing_without_force(project, hub, capsys):
    project.f(MIRROR).inline(pause_after=40)
    lose_machine(project)
    project.inline(pause_after=20, pull=False)
    assert "the Hub has a conflicting version of this run, saved at step 40" in capsys.readouterr().err
    project.cli("push", "c.toml", status=1)
    assert "The local run was kept" in project.cli("pull", "c.toml", status=1).stderr
    assert hub.steps()[-1] == 40
    project.cli("push", "c.toml", "--force")
    assert hub.steps() == [20]
    project.inline(pause_after=8, force=True)
    assert hub.steps()[-1] == 8


def write_output(project, names, text):
    for name in names:
        (project.only().folder / f"{name}.txt").write_text(f"{text} {name}")


def pulled_output(project, folder):
    project.cli("pull", "c.toml", "--dir", folder)
    return {path.read_text() for path in project.root.glob(f"{folder}/*/output/*.txt")}


def test_a_large_upload_is_several_commits_and_the_run_is_whole_if_it_is_cut_short(project, hub):
    project.f().inline(pause_after=8).resume("default")
    write_output(project, range(105), "old")
    project.f(MIRROR).cli("push", "c.toml")
    write_output(project, range(5, 110), "new")
    for name in range(5):
        (project.only().folder / f"{name}.txt").unlink()
    project.f().inline()

    second = len(hub.sizes) + 1
    hub.before = lambda kind: kind == "commit" and len(hub.sizes) == second and hub.closing.wait(100)
    pushing = project.f(MIRROR).background("push", "c.toml")
    until(lambda: hub.requests.count("commit") > second)
    pushing.kill()
    assert pulled_output(project, "cut") == {f"old {name}" for name in range(105)}

    hub.before, made = lambda kind: None, len(hub.sizes)
    project.cli("push", "c.toml")
    assert len(hub.sizes) == made + 1, "it goes on where it was"
    (tree,) = hub.runs().values()
    listed = json.loads(tree["manifest.json"])["files"]
    there = {name[4:]: hashlib.sha256(content).hexdigest() for name, content in tree.items() if name[:4] == "run/"}
    assert (there, len(tree)) == (listed, len(listed) + 3)
    assert {name for name in listed if "output/" in name} == {f"output/{name}.txt" for name in range(5, 110)}
    assert 90 < max(hub.sizes.values()) <= 100


def test_an_upload_waits_between_its_commits_for_the_budget_and_is_undone_if_the_run_trains_again(project, hub):
    project.f().inline(pause_after=8).resume("default")
    write_output(project, range(100), "old")
    project.f(MIRROR).cli("push", "c.toml")
    write_output(project, range(100), "new")
    project.f().inline(pause_after=12).resume("default")
    pushing = project.f(MIRROR.replace("100000", "3")).background("push", "c.toml")
    until(lambda: "to stay within commits_per_hour" in pushing.output)
    pushing.kill()
    assert (len(hub.sizes), "unfinished-upload.json" in next(iter(hub.runs().values()))) == (3, True)

    project.f().killed_at(17, saved=16)  # Its output may now be half written, so the Hub keeps the last whole one.
    project.f(MIRROR).cli("push", "c.toml")
    (tree,) = hub.runs().values()
    output = {content.decode() for name, content in tree.items() if name.endswith(".txt")}
    assert (output, "unfinished-upload.json" in tree) == ({f"old {name}" for name in range(100)}, False)


def test_replaced_checkpoints_are_squashed_away_and_slowed_down_with_a_warning(project, hub):
    steps = range(9, 65, 4)
    driver = project.f(MIRROR + "mirror.keep = 1\nmirror.history_gb = 0.0005").start(
        faults=dict.fromkeys(steps, "gate")
    )
    for step in steps:
        until(lambda step=step: step - 1 in hub.steps() or "warning" in driver.output)
        if "warning" not in driver.output:
            project.release(step)
    until(
        lambda: (
            "to stay within history_gb" in project.cli("status", "c.toml").stdout or project.release(hub.steps()[0] + 1)
        )
    )
    held_at = hub.steps()
    assert re.search(r"The Hub: new checkpoints replace [\d.,]+ GB an hour.* would use [\d.,]+ GB", driver.output)
    for step in steps[:-1]:
        project.release(step)
    project.saved(60)
    assert hub.steps() == held_at
    project.release(steps[-1])
    driver.wait()
    (tree,) = hub.runs().values()
    assert (hub.steps(), hub.stored()) == ([65], sum(map(len, set(tree.values()))))
    assert project.only().hub == {"step": 65, "behind": False}


@pytest.mark.parametrize("theirs", ["commit", "tag"])
def test_a_history_that_someone_else_has_a_part_in_is_never_squashed_unasked(project, hub, theirs):
    table = MIRROR + "mirror.keep = 1\nmirror.history_gb = 1e-6"
    project.f().inline(pause_after=8).resume("default")
    project.f(table).cli("push", "c.toml")
    ((branch, tree),) = hub.runs().items()
    if theirs == "commit":
        hub.add(branch, tree | {"notes.md": b"mine"}, "Add notes")
    else:
        hub.tags["v1"] = list(hub.branches[branch])
    history = list(hub.branches[branch])
    project.f().inline()
    said = project.f(table).cli("push", "c.toml").stderr
    assert {"commit": 'its commit "Add notes" was not made by', "tag": '"v1" depends on one of its commits'}[
        theirs
    ] in said
    assert (hub.branches[branch][:-1], hub.steps()) == (history, [65])


@pytest.mark.parametrize(
    ("token", "private", "complaint"),
    [
        ("", None, "there is no token"),
        ("hf_wrongSecret", True, "token is not valid"),
        (READER, True, "not allowed to write to someone/runs"),
        (READER, None, "not allowed to write to someone/runs"),
        (WRITER, False, "someone/runs is public"),
    ],
)
def test_what_could_never_be_uploaded_is_refused_at_the_start(project, hub, monkeypatch, token, private, complaint):
    monkeypatch.setenv("HF_TOKEN", token)
    hub.private = private
    hub.add("main", {})
    with pytest.raises(perdure.BadInput, match=complaint) as refusal:
        project.f(MIRROR).inline()
    assert project.trained() == []
    assert_no_secret(project, str(refusal.value))


@given(st.integers(1, 60), st.lists(st.tuples(st.floats(0, 200), st.booleans()), max_size=200))
def test_no_hour_has_more_commits_than_the_budget(budget, wishes):
    commits, now = [], 0.0
    for gap, urgent in wishes:
        now += gap
        now += max(0, budget_delay(commits, now, budget, urgent=urgent))
        commits.append(now)
    assert all(later - earlier >= 3600 - 1e-6 for earlier, later in zip(commits, commits[budget:], strict=False))


@pytest.mark.services
def test_shards_and_frozen_weights_come_back_whole_and_shared(project, hub):
    project.tuned(f"{MIRROR}seeds = [0, 1]\nresources.processes = 2")
    project.edit("tuned.py", "    update = ", "    torch.distributed.fsdp.fully_shard(model)\n    update = ")
    project.edit("tuned.py", "import torch\n", "import torch.distributed.fsdp\n")
    project.edit("tuned.py", "float(each.double().sum())", "each.numel()")
    project.run("--pause-after", "11", status=1)
    before = [run.weights() for run in project.runs()]
    lose_machine(project)
    project.cli("pull", "c.toml")
    for run, weights in zip(project.runs(), before, strict=True):
        assert weights["0.1.weight"].shape == (750, 750)
        assert all(each.equal(weights[name]) for name, each in run.weights().items())
    assert {path.stat().st_nlink for path in project.root.glob("runs/c/frozen/*")} == {3}


def test_many_images_travel_in_few_files_and_a_pulled_run_has_them_all(project, hub):
    source = """
        def train(run):
            for step in run.steps(6):
                run.log_media({f"image {number}": torch.rand(4, 4) for number in range(40)}, note=str(step))
        """
    project.function(source, MIRROR).inline(pause_after=3).resume("default")
    expected = shown(project.done_inline())
    (tree,) = hub.runs().values()
    assert (len(expected), sum(name.startswith("run/media/") for name in tree)) == (246, 1)
    lose_machine(project)
    project.cli("pull", "c.toml")
    assert shown(project.only()) == expected
    assert not list(project.root.glob("runs/c/*/media/*.zip"))


def test_the_hub_and_a_store_each_get_the_run_and_force_replaces_it_in_both(project, hub, folder_store):
    project.f(MIRROR + folder_store.key).inline(pause_after=20)
    assert (hub.steps()[-1], folder_store.steps()[-1]) == (20, 20)
    lose_machine(project)
    project.inline(pause_after=8, force=True)
    assert (hub.steps()[-1], folder_store.steps()[-1]) == (8, 8)
