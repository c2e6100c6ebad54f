"""`perdure doctor --engine`, on real Slurm and Ray."""

import signal

import pytest

from harness import until

pytestmark = pytest.mark.services


@pytest.mark.parametrize(
    "engine", [pytest.param(name, marks=pytest.mark.xdist_group(name)) for name in ("slurm", "ray")]
)
def test_all_holds_on_the_cluster_with_the_files_settings(project, request, engine):
    request.getfixturevalue(engine)
    project.write("c.toml", 'command = ["true"]\nresources.deterministic = false\nslurm.setup = ["touch was-set-up"]')
    report = project.cli("doctor", "c.toml", "--engine", engine).stdout
    assert (report.count("identical results"), report.count("exactly one gets it")) == (4, 2)
    assert "deterministic false" in " ".join(report.split())
    assert {path.name for path in project.root.iterdir()} == {"c.toml", *["was-set-up"] * (engine == "slurm")}


@pytest.mark.xdist_group("slurm")
def test_a_set_up_line_that_fails_on_the_nodes_is_shown(project, slurm):
    project.write("c.toml", 'command = ["true"]\nslurm.setup = ["module_that_is_missing load cuda"]')
    report = project.cli("doctor", "c.toml", "--engine", "slurm", status=1).stdout
    assert "module_that_is_missing: command not found" in " ".join(report.split())
    assert ".perdure-doctor" not in report
    assert (slurm.live(), [path.name for path in project.root.iterdir()]) == ([], ["c.toml"])


@pytest.mark.xdist_group("slurm")
def test_ctrl_c_takes_its_jobs_out_of_the_queue(project, slurm):
    project.write("c.toml", 'command = ["true"]\nslurm.partition = "closed"')
    doctor = project.background("doctor", "c.toml", "--engine", "slurm")
    until(lambda: "submitted" in doctor.output)
    assert slurm.live()
    doctor.signal_group(signal.SIGINT)
    output = doctor.wait(128 + signal.SIGINT)
    assert "jobs keep running" not in output
    assert "same command" not in output
    assert (slurm.live(), [path.name for path in project.root.iterdir()]) == ([], ["c.toml"])
