"""What is wrong with a cluster's settings is said without one."""

import pytest

import perdure


@pytest.mark.parametrize(
    ("lines", "flags", "complaint"),
    [
        ('slurm.partition = "a\\n#SBATCH --x"', {}, "it should be a name"),
        ('slurm.account = "$(id)"', {}, "it should be a name"),
        ('slurm.options = ["--qos=a\\nid"]', {}, "it should be one option"),
        ('slurm.options = ["--array=1-9"]', {}, "Perdure sets --array itself"),
        ('slurm.memory = "lots"', {}, 'a size such as "16G"'),
        ('slurm.time = "1m"\nslurm.warning = "2m"', {}, 'shorter than "time"'),
        ("slurm.partiton = 1", {}, 'Did you mean "partition"'),
        ("", {"engine": "slurm"}, "needs sbatch, which is not on the PATH"),
        ("", {"engine": "slrum"}, 'Did you mean "slurm"'),
        ("", {"detach": True}, "--detach needs --engine slurm"),
        ("", {"engine": "ray", "inline": True}, "cannot be combined with --engine ray"),
        ('ray.address = "ray://head"', {"engine": "ray"}, '"host:port"'),
        ("[thermal]", {"engine": "ray"}, "cannot watch the GPUs"),
    ],
)
def test_bad_settings_are_refused_and_nothing_is_written(project, monkeypatch, lines, flags, complaint):
    monkeypatch.setenv("PATH", str(project.root))
    project.write("c.toml", f'command = ["/bin/true"]\n{lines}')
    with pytest.raises(perdure.BadInput, match=complaint):
        perdure.run_campaign(project.file, **flags)
    assert [path.name for path in project.root.iterdir()] == ["c.toml"]


@pytest.mark.parametrize(
    ("resources", "options"),
    [
        ("processes = 4\ngpus = 4\nthreads = 2", ["--cpus-per-task=8", "--gres=gpu:4"]),
        ("processes = 4\ngpus = 4\nnodes = 2", ["--nodes=2", "--ntasks=2", "--cpus-per-task=2", "--gres=gpu:2"]),
        ("gpus = 0.25", ["--cpus-per-task=3", "--gres=gpu:1"]),
    ],
)
def test_the_script_asks_for_what_its_runs_need(project, resources, options):
    project.function("def train(run): pass", f"seeds = [0, 1, 2, 3]\nslurm.pack = 3\n[resources]\n{resources}")
    project.environment["PATH"] = ""
    script = project.run("--engine", "slurm", "--dry-run", "--slots", "5").stdout
    assert all(f"\n#SBATCH {option}\n" in script for option in [*options, "--array=0-1%5"])
