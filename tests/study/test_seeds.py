import json

from studies import bowl, history

from surface.recorded import assert_keys

NOISY = """
    import os, random
    def train(run):
        if run.config["mean"] == 9 and not os.path.exists("fixed"):
            raise RuntimeError("boom")
        return {"x": random.Random(f"{run.seed} {run.config['tag']}").gauss(run.config["mean"], 1)}
"""


def noisy(project, means, seeds="{ min = 3, max = 12 }"):
    experiments = "".join(
        f"experiments.{tag}.config = {{ mean = {mean}, tag = '{tag}' }}\n" for tag, mean in means.items()
    )
    return project.function(NOISY, f"goal = 'max x'\nretries = 0\nseeds = {seeds}\n{experiments}")


def seeds_of(campaign):
    return {
        name: [run.seed for run in campaign if run.experiment == name] for name in {run.experiment for run in campaign}
    }


def report(project):
    return json.loads(project.cli("report", "c.toml", "--json").stdout)


def test_seeds_are_added_for_those_that_can_still_come_first_until_one_is_best(project, capsys):
    campaign = noisy(project, {"a": 0, "b": 3, "c": -100}, "{ min = 3, max = 40 }").inline()
    seeds, found = seeds_of(campaign), report(project)
    assert (campaign.complete, seeds["a"], seeds["c"]) == (True, seeds["b"], list(range(len(seeds["c"]))))
    assert len(seeds["c"]) < len(seeds["b"]) < 40
    assert f"b is shown to be best, after {len(seeds['b'])} seeds." in capsys.readouterr().out
    assert (found["seeds"]["best"], {each["verdict"] for each in found["comparisons"]}) == ("b", {"better"})
    assert_keys("seeds", found["seeds"] | {"dropped": list(found["seeds"]["dropped"].values())})


def test_equal_groups_get_the_most_seeds_and_no_winner(project):
    assert seeds_of(noisy(project, {"a": 0, "b": 0}).inline()) == {name: list(range(12)) for name in "ab"}
    text = project.cli("report", "c.toml", "--format", "table").stdout
    assert ("No group is shown to be best after 12 seeds" in text, "Lai's sequential method" in text) == (True, True)


def test_slots_and_drivers_change_no_round(project):
    noisy(project, {"a": 0, "b": 3, "c": -100})
    for driver in [project.start("--slots", "3") for _ in range(2)]:
        driver.wait()
    assert history(project.runs()) == history(project.inline(dir=project.root / "alone"))


def test_a_group_that_failed_comes_back_when_it_is_fixed(project, capsys):
    assert not noisy(project, {"a": 0, "b": 9, "c": 3}).inline().complete
    assert "Dropped because a run failed or diverged: b." in capsys.readouterr().out
    project.write("fixed", "")
    assert history(project.inline()) == history(project.inline(dir=project.root / "alone"))
    assert report(project)["seeds"]["best"] == "b"


def test_a_parent_gets_the_seeds_that_its_children_need(project):
    text = "seeds = { min = 2, max = 4 }\nexperiments.a.config.steps = 1\n"
    text += "experiments.b = { after = 'a', train = 'bowl.py:tune', goal = 'max score', grid.lr = [0.1, 0.2] }"
    campaign = bowl(project, text).inline()
    assert (campaign.complete, seeds_of(campaign)) == (True, {"a": [0, 1, 2, 3], "b": [0, 1, 2, 3] * 2})


def test_with_a_fixed_list_the_report_estimates_the_seeds_needed(project):
    noisy(project, {"a": 0, "b": 0.5}, "[0, 1, 2, 3]").inline()
    (comparison,) = report(project)["comparisons"]
    assert (comparison["verdict"], comparison["seeds_needed"] > 4) == ("not distinguishable", True)
    assert f"about {comparison['seeds_needed']} for" in project.cli("report", "c.toml", "--format", "table").stdout
