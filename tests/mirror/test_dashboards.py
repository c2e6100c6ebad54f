"""TensorBoard's files, read by its own reader, and W&B's, written by its own client."""

import json
import os
import shutil
import struct
import subprocess
import sys

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader
from tensorboard.plugins.hparams.metadata import SESSION_START_INFO_TAG, parse_session_start_info_plugin_data

import perdure
from harness import DAMAGE, shown, until
from wandb_service import WandbService

isolated = pytest.mark.usefixtures("loopback_only")


def events(project, tag):
    """All that were written, whatever a reader would purge."""
    loaders = (LegacyEventFileLoader(str(path)) for path in project.root.glob("runs/c/tensorboard/*/*/*"))
    written = (event for loader in loaders for event in loader.Load())
    return [(event.step, value.simple_value) for event in written for value in event.summary.value if value.tag == tag]


def losses(run):
    return [(row["step"], pytest.approx(row["loss"])) for row in run.metrics() if "loss" in row]


def test_tensorboard_has_each_step_once_while_it_trains_and_across_a_kill(project):
    driver = project.judged(top="mirror.tensorboard = true", every=10).start(faults={17: "nap", 18: "gate"})
    project.at(18)
    until(lambda: [step for step, _ in events(project, "loss")] == [*range(1, 18)])
    driver.kill()
    perdure.load(project.file).steer("default", {"lr": 0.02})
    run = project.done_inline()
    assert events(project, "loss") == losses(run)

    (folder,) = project.root.glob("runs/c/tensorboard/default/*")
    reader = EventAccumulator(str(folder), size_guidance={"scalars": 0}).Reload()
    assert [(event.step, event.value) for event in reader.Scalars("loss")] == losses(run)
    assert reader.Scalars("window/score")[0].value == pytest.approx(run.value("score"))
    about = parse_session_start_info_plugin_data(reader.PluginTagToContent("hparams")[SESSION_START_INFO_TAG])
    assert (about.hparams["lr"].number_value, about.hparams["run.experiment"].string_value) == (0.01, "default")


def test_tensorboard_is_filled_in_afterwards_from_a_commands_rows(project):
    rows = [{"step": 1, "loss": 2, "note": "text"}, {"step": 1, "loss": 3}, {"step": 2, "loss": 1e300, "big": 10**400}]
    project.write("rows", "".join(json.dumps(row) + "\n" for row in rows))
    project.write("c.toml", 'command = ["cp", "rows", "{folder}/metrics.jsonl"]\n[experiments."../../a b"]')
    project.run()
    assert "there is no mirror to push to" in project.cli("push", "c.toml", status=2).stderr
    project.edit("c.toml", "[exp", "mirror.tensorboard = true\n[exp")
    for _ in range(2):
        assert "1 run added" in project.cli("push", "c.toml").stderr
        assert events(project, "loss") == [(1, 3), (2, float("inf"))]
        shutil.rmtree(project.root / "runs/c/tensorboard")


def records(path):
    """A .wandb file is a LevelDB log of protobufs, after a header of 7 bytes."""
    from wandb.proto.wandb_internal_pb2 import Record

    data, at, parts = path.read_bytes(), 7, b""
    while at + 7 <= len(data):
        if (room := -at % 32768) and room < 7:
            at += room
            continue
        size, kind = struct.unpack_from("<HB", data, at + 4)
        parts, at = parts + data[at + 7 : at + 7 + size], at + 7 + size
        if kind in (1, 4):
            yield Record.FromString(parts)
            parts = b""


def values(items):
    return {item.key or item.nested_key[0]: json.loads(item.value_json) for item in items}


@isolated
def test_wandb_has_each_step_once_across_a_pause_with_its_config_and_group(project, monkeypatch, tmp_path):
    for name, value in {"WANDB_MODE": "offline", "WANDB_API_KEY": "Secret" + "0" * 34, "HOME": tmp_path}.items():
        monkeypatch.setenv(name, str(value))
    project.f('mirror.wandb = "team/study"', tables="[experiments.wide]").inline(pause_after=20).resume("wide")
    assert len(list(project.root.glob("runs/c/wandb/offline-run-*"))) == 1
    run = project.done_inline()
    (file,) = project.root.glob("runs/c/wandb/offline-run-*/*.wandb")
    found = list(records(file))
    about = next(record.run for record in found if record.HasField("run"))
    assert (about.entity, about.project, about.run_group, about.display_name) == ("team", "study", "wide", "wide")
    assert values(about.config.update)["lr"] == 0.01
    rows = [values(record.history.item) for record in found if record.HasField("history")]
    assert [row["_step"] for row in rows] == [*range(66)]
    assert [(row["_step"], row["loss"]) for row in rows[1:]] == losses(run)
    assert any("results/loss" in values(record.summary.update) for record in found)
    assert not any(b"Secret" in path.read_bytes() for path in project.root.rglob("*") if path.is_file())


@isolated
def test_wandb_without_a_key_is_refused_at_the_start(project, monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    for name in ("WANDB_MODE", "WANDB_API_KEY"):
        monkeypatch.delenv(name, raising=False)
    with pytest.raises(perdure.BadInput, match="WANDB_API_KEY"):
        project.f('mirror.wandb = "study"').inline()
    assert project.trained() == []


@pytest.fixture
def service(project, tmp_path, loopback_only):
    with WandbService() as service:
        project.environment = {
            "HOME": str(tmp_path),
            "WANDB_API_KEY": "Secret" + "0" * 34,
            "WANDB_BASE_URL": f"http://127.0.0.1:{service.server_port}",
            "WANDB_MODE": "online",
            "WANDB_X_FILE_STREAM_TRANSMIT_INTERVAL": "0.2",
        }
        yield service
        service.shutdown()


def sent_losses(rows):
    return [(row["_step"], row["loss"]) for row in map(json.loads, rows[1:])]


@pytest.mark.services
def test_wandb_online_has_each_step_once_across_a_kill(project, service):
    driver = project.f('mirror.wandb = "study"', every=10).start(faults={17: "nap", 18: "gate"})
    until(lambda: any(len(rows) > 15 for rows in list(service.runs.values())))
    driver.kill()
    assert not any(b"Secret" in path.read_bytes() for path in project.root.rglob("*") if path.is_file())
    project.run()
    assert list(map(sent_losses, service.runs.values())) == [losses(project.only())]


@pytest.mark.services
def test_a_run_that_is_deleted_in_wandb_while_it_trains_is_sent_whole_under_a_new_id(project, service):
    driver = project.f('mirror.wandb = "study"').start(faults={17: "nap", 18: "gate"})
    until(lambda: any(len(rows) > 15 for rows in list(service.runs.values())))
    first = service.delete()
    project.release(18)
    assert f"default was deleted, so it is uploaded again as {first}-2" in driver.wait()
    assert {id: sent_losses(rows) for id, rows in service.runs.items()} == {f"{first}-2": losses(project.only())}


@pytest.mark.services
def test_a_deleted_id_that_the_client_retries_until_it_times_out_is_asked_for_only_once(project, service):
    def push():
        hasty = "import perdure.mirror.wandb as w, perdure.cli.app as app; w.ANSWER_SECONDS = 4; app.main()"
        project.f('mirror.wandb = "study"')
        command, variables = [sys.executable, "-c", hasty, "push", "c.toml"], os.environ | project.environment
        subprocess.run(command, cwd=project.root, env=variables, check=True)

    project.f().inline(pause_after=8).resume("default")
    push()
    first, service.refusal = service.delete(), 409
    project.f().inline(pause_after=20).resume("default")
    push()
    service.refused.clear()
    project.f().inline()
    push()
    assert {id: sent_losses(rows) for id, rows in service.runs.items()} == {f"{first}-2": losses(project.only())}
    assert service.refused == []


def media_of(run, name, key):
    return [(each["step"], each[key]) for each in shown(run) if each["name"] == name]


def test_tensorboard_has_each_medium_once_while_it_trains_and_across_a_kill(project):
    driver = project.with_media("mirror.tensorboard = true").start(faults={7: "gate"})
    project.at(7)
    until(lambda: [step for step, _ in events(project, "val/sample")] == [2, 4, 6])
    assert [step for step, _ in events(project, "first")] == [0]
    driver.kill()
    DAMAGE["NUL"](project.only().media()[1]["path"])
    perdure.load(project.file).steer("default", {"lr": 0.5})
    run = project.done_inline()

    (folder,) = project.root.glob("runs/c/tensorboard/default/*")
    reader = EventAccumulator(str(folder), size_guidance={"images": 0, "histograms": 0, "tensors": 0}).Reload()
    images = [(event.step, event.encoded_image_string) for event in reader.Images("val/sample")]
    assert images == media_of(run, "val/sample", "path")[1:]
    texts = [(event.step, event.tensor_proto.string_val[0].decode()) for event in reader.Tensors("note")]
    assert (texts, reader.SummaryMetadata("note").plugin_data.plugin_name) == (media_of(run, "note", "text"), "text")
    counts = [(event.step, event.histogram_value.bucket) for event in reader.Histograms("loss/histogram")]
    assert (counts, events(project, "loss")) == (media_of(run, "loss", "counts"), losses(run))


def assert_wandb_has_its_media(run, rows, read):
    def sent(name):
        return [(row["_step"], row[name]) for row in rows if name in row]

    assert [row["_step"] for row in rows] == [*range(13)]
    assert sent("loss") == losses(run)
    for name in ("first", "val/sample"):
        assert [(step, read(image["path"])) for step, image in sent(name)] == media_of(run, name, "path")
    assert [(step, each["values"]) for step, each in sent("loss/histogram")] == media_of(run, "loss", "counts")
    pages = [(step, read(page["path"]).decode()) for step, page in sent("note")]
    assert [step for step, page in pages if f"&lt;step&gt; {step} of" in page] == [*range(2, 13, 2)]
    assert [step for step, _ in sent("last")] == [12]


def nested(items):
    row = {}
    for item in items:
        *parents, key = item.nested_key or [item.key]
        (row.setdefault(parents[0], {}) if parents else row)[key] = json.loads(item.value_json)
    return row


@isolated
def test_wandb_offline_has_each_medium_once(project, monkeypatch, tmp_path):
    for name, value in {"WANDB_MODE": "offline", "HOME": tmp_path}.items():
        monkeypatch.setenv(name, str(value))
    run = project.with_media('mirror.wandb = "study"').done_inline()
    (file,) = project.root.glob("runs/c/wandb/offline-run-*/*.wandb")
    rows = [nested(record.history.item) for record in records(file) if record.HasField("history")]
    assert_wandb_has_its_media(run, rows, lambda path: (file.parent / "files" / path).read_bytes())


@pytest.mark.services
def test_wandb_online_has_each_medium_once_across_a_long_set_up_and_a_kill(project, service):
    driver = project.with_media('mirror.wandb = "study"').start(faults={"setup": "gate", 8: "gate"})
    until(lambda: service.runs)
    project.release("setup")
    until(lambda: any(len(rows) > 5 for rows in list(service.runs.values())))
    driver.kill()
    service.files.clear()  # As if the rows had arrived, and their files had not.
    project.run()
    (rows,) = service.runs.values()
    assert_wandb_has_its_media(project.only(), list(map(json.loads, rows)), service.files.get)
