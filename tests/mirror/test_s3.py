"""The store's mirror, against real S3 servers."""

import shutil
import signal
import sys
import threading

import pytest

import perdure
from harness import PROGRAMS, Driver, Project, bits, until
from s3 import READER, Rclone
from warm import SCRIPTS

pytestmark = [pytest.mark.services, pytest.mark.xdist_group("s3")]

#: Its checkpoints have 8 MB, and so go in two parts.
LARGE = """
    def train(run):
        weights = torch.nn.Linear(2000, 1000)
        for step in run.steps(6, model=weights):
            happen(step, run)
            weights.weight.data += torch.randn(2000)
    """


def lose_machine(project):
    shutil.rmtree(project.root / "runs")
    project.trained()


def assert_no_secret(project, *outputs):
    stored = [path.read_bytes() for path in project.root.rglob("*") if path.is_file()]
    assert not any(b"Secret" in content for content in [*stored, *(output.encode() for output in outputs)])


def test_a_campaign_whose_machine_vanished_resumes_elsewhere_with_the_same_bits(project, store, straight):
    driver = project.f(store.key).start(faults={9: "gate", 42: "gate"})
    until(lambda: 8 in store.steps())
    project.release(9)
    project.at(42)
    until(lambda: 40 in store.steps())
    driver.kill()
    lose_machine(project)

    said = project.run().stderr
    assert "pulled      default  at step 40" in said
    assert ([step for _, step in project.trained()], bits(project.only())) == ([*range(41, 66)], straight())
    assert (len(store.steps()), store.steps()[-1], store.unneeded(), len(store.names("c/manifests"))) == (2, 65, [], 2)
    uploads = [request for request in store.relay.requests if request.startswith("PUT") and "/objects/" in request]
    (manifest,) = store.manifests().values()
    assert [
        sum(manifest["files"][name] in upload for upload in uploads)
        for name in ("spec.json", "attempts/0001/start.json")
    ] == [1, 1]
    assert "The store is up to date" in project.cli("status", "c.toml").stdout
    assert_no_secret(project, driver.output, said)


def test_a_script_whose_machine_vanished_resumes_elsewhere_with_the_same_bits(project, store):
    for name in ("faults.py", "shown.py"):
        shutil.copy(PROGRAMS / name, project.root)
    shutil.copy(PROGRAMS / "scripts/epochs.py", project.root / "train.py")
    project.environment[SCRIPTS] = "1"

    def start(faults=None, **variables):
        log, env = project.root.parent / f"{len(project.drivers)}.log", project._env(faults) | variables
        project.drivers.append(Driver([sys.executable, "train.py"], project.root, env, log))
        return project.drivers[-1]

    start(PERDURE_DIR="straight").wait()
    project.environment |= {"PERDURE_STORE": store.address, "PERDURE_EVERY": "1"}
    script = start({"step 3": "gate"})
    until(lambda: 2 in store.steps("train"))
    script.kill()
    lose_machine(project)

    assert "resuming from step 2" in start().wait()
    (run,), (expected,) = (perdure.load(project.root / name).runs for name in ("train.py", "straight"))
    assert (run.state, run.digest, run.attempts) == ("done", expected.digest, 2)
    assert store.steps("train")[-1] == run.step
    assert_no_secret(project, *(each.output for each in project.drivers))


@pytest.mark.parametrize("trouble", ["stopped", "hung"])
def test_a_server_that_fails_in_mid_upload_harms_no_run_and_gets_it_later(project, store, seaweed, trouble):
    project.function(LARGE, "checkpoints.every = 1")
    expected = bits(project.inline(dir=project.root / "straight").runs[0])
    failed = threading.Event()

    def fail(request):
        if "partNumber=2" in request and not failed.is_set():
            seaweed.stop() if trouble == "stopped" else seaweed.process.send_signal(signal.SIGSTOP)
            failed.set()

    store.relay.before, project.environment["AWS_TIMEOUT"] = fail, "3s"
    driver = project.function(LARGE, store.key + "checkpoints.every = 1").start(faults={2: "gate", 6: "gate"})
    try:
        until(failed.is_set)
        project.release(2)
        project.saved(5)
        why = "the connection failed" if trouble == "stopped" else "the server did not answer in time"
        until(lambda: f"The store is behind on 1 run: {why}" in project.cli("status", "c.toml").stdout)
        project.release(6)
        until(lambda: project.only().state == "done")
    finally:
        if failed.is_set():
            seaweed.start() if trouble == "stopped" else seaweed.process.send_signal(signal.SIGCONT)
    driver.wait()
    assert (bits(project.only()), project.only().attempts, store.steps(), store.unneeded()) == (expected, 1, [6], [])
    lose_machine(project)
    project.cli("pull", "c.toml")
    assert bits(project.only()) == expected


def test_of_two_machines_that_race_one_wins_and_the_other_is_told(project, store, tmp_path):
    project.f(store.key).inline(pause_after=8).resume("default")
    project.cli("push", "c.toml")
    machines = [project, Project(tmp_path / "other").f(store.key)]
    machines[1].cli("pull", "c.toml")
    for machine in machines:
        machine.f().inline(pause_after=20)
        machine.f(store.key)
    both = threading.Barrier(2)
    store.relay.before = lambda request: request.startswith("PUT") and is_next(request) and both.wait(60)
    (last,) = store.manifests()

    def is_next(request):
        return f"{int(last[-17:-5]) + 1:012d}.json" in request

    pushes = [machine.background("push", "c.toml") for machine in machines]
    statuses = [push.process.wait(100) for push in pushes]
    assert (sorted(statuses), both.broken) == ([0, 1], False)
    assert "the store has a conflicting version of this run, saved at step 20" in pushes[statuses.index(1)].output
    assert store.unneeded() == []
    winner, loser = (machines[statuses.index(status)] for status in (0, 1))
    assert "The local run was kept" in loser.cli("pull", "c.toml", status=1).stderr
    loser.cli("pull", "c.toml", "--force")
    starts = [next(each.root.glob("runs/c/*/attempts/0002/start.json")).read_bytes() for each in (winner, loser)]
    assert starts[0] == starts[1]


def test_a_slow_machine_that_others_have_passed_deletes_nothing_of_theirs(project, store, tmp_path):
    slow = Project(tmp_path / "slow")
    slow.f().inline(pause_after=4)
    held, passed = threading.Event(), threading.Event()

    def hold(request):
        if request.startswith("PUT") and "/manifests/" in request and not held.is_set():
            held.set()
            passed.wait(60)

    store.relay.before = hold
    pushing = slow.f(store.key).background("push", "c.toml")
    until(held.is_set)
    for step in (8, 12, 16):
        project.f(store.key).inline(pause_after=step).resume("default")
    assert not any(name.endswith("00001.json") for name in store.names()), "so its own first version can be created"
    passed.set()
    assert "a conflicting version of this run, saved at step 16" in pushing.wait(1)
    assert (store.steps(), store.unneeded()) == ([12, 16], [])
    lose_machine(project)
    assert "at step 16" in project.cli("pull", "c.toml").stderr


def test_what_keep_drops_is_deleted_after_a_kill_between_the_manifest_and_the_deletion(project, store):
    table = store.key + "mirror.keep = 1"
    project.f(table).inline(pause_after=8).resume("default")
    project.f().inline()
    killed = threading.Event()
    store.relay.before = lambda request: store.steps() == [65] and killed.wait(60)
    pushing = project.f(table).background("push", "c.toml")
    until(lambda: store.steps() == [65])
    pushing.kill()
    killed.set()
    assert store.unneeded()
    lose_machine(project)
    assert project.inline().complete
    assert (store.unneeded(), project.trained()) == ([], [])


def test_frozen_tensors_are_uploaded_once_for_all_runs_and_deleted_with_the_last(project, store):
    top = f"{store.key}seeds = [0, 1, 2]\nmirror.keep = 1\nconfig.thaw = 10"
    project.tuned(top)
    project.edit("c.toml", '[evaluate]\nfunction = "tuned.py:evaluate"\nwindow = 0.25', "")
    project.edit("c.toml", 'goal = "min loss"', "")
    campaign = project.inline(pause_after=8)
    shared = store.names("c/shared")
    assert 2_250_000 < sum(len(store.read(name)) for name in shared) < store.relay.bytes < 2 * 2_250_000
    for run in campaign:
        campaign.resume(run.name)
    project.inline(seeds=[0, 1])
    assert store.names("c/shared") == shared, "the third run still needs them"
    lose_machine(project)
    assert project.inline().complete
    assert ([step for _, step in project.trained()], store.names("c/shared")) == ([9, 10, 11, 12], [])
    assert store.unneeded() == []


@pytest.mark.parametrize(
    ("variables", "complaint"),
    [
        ({}, "the bucket of s3://misspelled/team/.* does not exist"),
        ({"AWS_SECRET_ACCESS_KEY": "wrongSecret"}, r"keys are not valid.*403 SignatureDoesNotMatch"),
        ({"AWS_ACCESS_KEY_ID": "wrongSecret"}, r"keys are not valid.*403 InvalidAccessKeyId"),
        ({"AWS_ACCESS_KEY_ID": "writerSecretId\r"}, "AWS_ACCESS_KEY_ID contains a space, a line break"),
        ({"AWS_ACCESS_KEY_ID": "", "AWS_SECRET_ACCESS_KEY": ""}, "there are no access keys"),
        ({"AWS_ENDPOINT_URL": "127.0.0.1:9000"}, "AWS_ENDPOINT_URL should look like"),
    ],
)
def test_a_store_that_cannot_be_read_is_refused_before_anything_trains(
    project, store, monkeypatch, variables, complaint
):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(perdure.BadInput, match=complaint) as refusal:
        project.f(store.key if variables else store.key.replace("//runs", "//misspelled")).inline()
    assert project.trained() == []
    assert not [request for request in store.relay.requests if not request.startswith("GET")]
    assert_no_secret(project, str(refusal.value))


@pytest.mark.parametrize("trouble", ["keys", "silence"])
def test_while_the_store_cannot_be_read_only_the_runs_that_are_here_go_on(project, store, monkeypatch, capsys, trouble):
    project.f().inline(pause_after=8).resume("default")
    if trouble == "keys":
        monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "expiredSecret")
    else:
        monkeypatch.setenv("AWS_TIMEOUT", "200ms")
        store.relay.before = lambda request: threading.Event().wait(2)
    campaign = project.f(store.key + 'seeds = [0, 1]\nmirror.wait = "0s"').inline()
    said = capsys.readouterr().err
    assert [run.state for run in campaign] == ["done", "pending"]
    why = "the access keys are not valid" if trouble == "keys" else "the server did not answer in time"
    assert (f"The store cannot be read: {why}" in said, "--no-pull" in said) == (True, True)
    assert_no_secret(project, said)


def test_keys_that_only_read_pull_and_train_with_a_warning(project, store, monkeypatch, capsys, straight):
    project.f(store.key).inline(pause_after=8).resume("default")
    project.cli("push", "c.toml")
    lose_machine(project)
    for name, value in READER.items():
        monkeypatch.setenv(name, value)
    assert (bits(project.done_inline()), project.trained()[0][1], store.steps()[-1]) == (straight(), 9, 8)
    assert (
        "no runs will be uploaded: the access keys are not valid, or are not allowed to write to"
        in capsys.readouterr().err
    )


def test_a_server_that_ignores_conditional_writes_gets_no_run_and_training_goes_on(project, store_on, straight):
    with Rclone() as server:
        store = store_on(server)
        said = project.f(store.key + "mirror.strict = true").run(status=1).stderr
        assert said.index("ignores conditional writes") < said.index("1 to train")
        assert "ignores conditional writes" in project.cli("push", "c.toml", status=2).stderr
        assert (bits(project.only()), store.names()) == (straight(), [])
