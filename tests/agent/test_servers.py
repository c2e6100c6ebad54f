"""Whole episodes through the real OpenEnv, MCP and OpenAI clients."""

import asyncio
import contextlib
import gzip
import http.server
import json
import os
import re
import struct
import sys
import threading

import numpy as np
import psutil
import pytest
import requests
import typer.testing
import yaml

import perdure
from harness import PERDURE, Project, alive, until
from perdure.agent.episode import TOOLS
from surface.recorded import assert_keys

pytestmark = pytest.mark.usefixtures("loopback_only")

SCRIPT = [
    ("configure_training", {"learning_rate": 0.01, "dropout": 0.1, "augmentation": True}),
    ("run_epochs", {"num_epochs": 3}),
    ("toggle_augmentation", {"enabled": False}),
    ("run_epochs", {"num_epochs": 2}),
    ("submit_model", {}),
]
OTHER = [("adjust_learning_rate", {"new_lr": 0.003}), ("run_epochs", {"num_epochs": 9}), ("submit_model", {})]


async def played(call, script):
    answers = []
    for name, arguments in script:
        answer = await call(name, arguments)
        while answer.get("pending"):
            answer = await call("get_training_status", {})
        answers.append(answer | {"epoch_time_seconds": None})  # All else is the same every time.
    return answers


@contextlib.contextmanager
def serving(project, *flags):
    server = project.background("agent", "serve", "--port", "0", *flags)
    server.url = "http://127.0.0.1:" + until(lambda: re.search(r"Serving on .*:(\d+),", server.output))[1]
    yield server
    assert "Traceback" not in server.output
    server.kill()


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with serving(Project(tmp_path_factory.mktemp("served") / "project"), "--max-episodes", "2") as server:
        yield server


def client(url, **options):
    from openenv.core import GenericEnvClient

    return GenericEnvClient(base_url=url, **options)


def tool_call(name, arguments):
    return {"type": "call_tool", "tool_name": name, "arguments": arguments}


async def over_openenv(url, script):
    async with client(url) as env:
        assert (await env.reset(task="easy_digits")).observation["result"]["remaining_budget"] == 60

        async def call(name, arguments):
            step = await env.step(tool_call(name, arguments))
            answer = step.observation["result"]
            assert (step.reward, step.done) == (answer["reward"], answer["done"])
            return answer

        answers = await played(call, script)
        late = await env.step(tool_call("submit_model", {}))
        assert (late.reward, late.done, "episode is over" in late.observation["error"]["message"]) == (0, True, True)
        assert (await env.state())["step_count"] == len(script)
        return answers


@contextlib.asynccontextmanager
async def mcp_session(folder, *flags):
    from mcp import ClientSession, StdioServerParameters, stdio_client

    command = StdioServerParameters(
        command=PERDURE[0], args=[*PERDURE[1:], "agent", "mcp", *flags], cwd=folder, env=os.environ
    )
    async with stdio_client(command, sys.__stderr__) as streams, ClientSession(*streams) as session:
        await session.initialize()

        async def call(name, arguments):
            result = await session.call_tool(name, arguments)
            answer = json.loads(result.content[0].text)
            assert result.isError == (list(answer) == ["error"])
            return answer

        yield session, call


async def over_mcp(folder, script):
    async with mcp_session(folder, "--task", "easy_digits") as (session, call):
        assert len((await session.list_tools()).tools) == 6
        assert "from 1 up to 20" in (await call("run_epochs", {"num_epochs": 99}))["error"]
        return await played(call, script)


def together(*episodes):
    async def gathered():
        return await asyncio.gather(*episodes)

    return asyncio.run(gathered())


def test_two_episodes_at_once_give_the_results_of_each_alone_over_either_protocol(server, tmp_path):
    alone = [asyncio.run(over_openenv(server.url, SCRIPT)), asyncio.run(over_mcp(tmp_path, OTHER))]
    assert 0 < alone[0][-1]["score"] != alone[1][-1]["score"] > 0
    assert together(over_openenv(server.url, SCRIPT), over_openenv(server.url, OTHER)) == alone
    assert together(over_mcp(tmp_path, SCRIPT), over_mcp(tmp_path, OTHER)) == alone


def test_calls_that_are_sent_together_are_done_in_order(tmp_path):
    async def batch():
        async with mcp_session(tmp_path, "--task", "easy_digits") as (_, call):
            await call("run_epochs", {"num_epochs": 1})
            return await asyncio.gather(*(call("get_training_status", {}) for _ in range(13)))

    assert [answer["remaining_actions"] for answer in asyncio.run(batch())] == list(range(13, 0, -1))


def openenv_validate(*flags):
    """In this process, which has already spent seconds on importing OpenEnv."""
    from openenv.cli.__main__ import app

    done = typer.testing.CliRunner().invoke(app, ["validate", *flags])
    assert done.exit_code == 0, done.output
    return done.stdout


def test_openenv_validate_accepts_the_server(server):
    assert "Verdict: PASS" in openenv_validate("--url", server.url)


def test_the_stock_tool_client_lists_and_calls_the_tools(server):
    from openenv.core.mcp_client import MCPToolClient

    async def play():
        async with MCPToolClient(server.url) as env:
            await env.reset()
            return [tool.name for tool in await env.list_tools()], await env.call_tool("submit_model")

    names, answer = asyncio.run(play())
    assert ("run_epochs" in names, answer["result"]["score"], answer["done"]) == (True, 0, True)


def test_a_client_written_for_openenv_hack_plays_a_whole_episode(project):
    from openenv.core.env_server.mcp_types import CallToolAction
    from openenv.core.mcp_client import MCPToolClient

    digits_as_mnist(project.root / "mnist")
    data = [f"easy_mnist.{setting}" for setting in ("data_dir=mnist", "train_size=1000", "val_size=250")]
    with serving(project, "--call-seconds", "200", "--set", *data) as server, MCPToolClient(server.url).sync() as env:
        task = env.reset(task_id="easy_mnist").observation.metadata
        assert (task["task_id"], task["max_epochs"], task["target_value"]) == ("easy_mnist", 100, 0.96)
        assert [tool.name for tool in env.list_tools()] == task["available_tools"]

        result = env.call_tool("configure_training", optimizer="adamw", learning_rate=0.003, batch_size=64)
        assert result["metrics"]["remaining_budget"] == 100
        result = env.call_tool("run_epochs")
        assert (result["current_epoch"], result["val_accuracy"] > 0.9) == (10, True)
        assert result["result"].items() <= result.items()
        refused = env.step(CallToolAction(tool_name="run_epochs", arguments={"num_epochs": 21}))
        assert "from 1 up to 20" in refused.observation.metadata["error"]
        env.call_tool("toggle_augmentation")
        env.call_tool("adjust_learning_rate", new_lr=0.0005)
        step = env.step(CallToolAction(tool_name="run_epochs", arguments={"num_epochs": 2}))
        assert (step.observation.result["epochs_just_trained"], step.done) == (2, False)

        status = env.call_tool("get_training_status")
        assert (status["current_lr"], status["epoch_time_seconds"] > 0) == (0.0005, True)
        settings = {"optimizer": "adamw", "augmentation": True, "augmentation_strength": 0.5}
        assert settings.items() <= status["current_config"].items()
        result = env.call_tool("submit_model")

    (run,) = perdure.load(next(project.root.glob("episodes/easy_mnist-*/episode.toml"))).runs
    assert 0 < result["grade"]["score"] == pytest.approx(min(1, (run.results["test/accuracy"] - 0.88) / 0.095))
    assert result["final_metrics"]["best_val_accuracy"] == run.results["best_val_accuracy"]


def digits_as_mnist(folder):
    """scikit-learn's small digits, in MNIST's files."""
    from sklearn.datasets import load_digits

    digits = load_digits()
    order = np.random.default_rng(0).permutation(len(digits.target))
    images, labels = (digits.images[order] * 15).astype(np.uint8), digits.target[order].astype(np.uint8)
    folder.mkdir()
    for part, rows in (("train", slice(1400)), ("t10k", slice(1400, None))):
        for kind, array in (("images-idx3", images[rows]), ("labels-idx1", labels[rows])):
            header = struct.pack(f">{array.ndim + 1}I", 0x800 + array.ndim, *array.shape)
            (folder / f"{part}-{kind}-ubyte.gz").write_bytes(gzip.compress(header + array.tobytes()))


def test_a_client_that_knows_nothing_of_pending_gets_the_score_of_all_its_epochs(project):
    from openenv.core.mcp_client import MCPToolClient

    with serving(project, "--call-seconds", "0") as server, MCPToolClient(server.url).sync() as env:
        with pytest.raises(RuntimeError, match="Pass only one"):
            env.reset(task_id="easy_digits", task="easy_mnist")
        env.reset(task_id="easy_digits")
        assert env.call_tool("run_epochs", num_epochs=12)["pending"]
        result = env.call_tool("submit_model")
    assert (result["error"], result["current_epoch"], result["grade"]["score"] > 0) == (None, 12, True)


def test_init_writes_a_folder_that_openenv_validate_accepts(project):
    project.cli("init", "tuning")
    for flags, verdict in ((["--level", "static"], "pass"), ([], "warn")):
        with contextlib.chdir(project.root):
            report = json.loads(openenv_validate("--json", *flags))
        assert report["verdict"] == verdict
        assert [result["status"] for result in report["results"] if result["status"] != "skip"] == ["pass"]
    assert report["manifest"]["capabilities"]["declared_tools"] == [tool.name for tool in TOOLS]


def test_the_dockerfiles_command_serves_on_the_port_that_is_declared(project):
    project.cli("init", "tuning")
    program, *arguments = json.loads(re.search(r"^CMD (.*)", (project.root / "Dockerfile").read_text(), re.M)[1])
    port = yaml.safe_load((project.root / "openenv.yaml").read_text())["port"]
    project.environment["PERDURE_TOKEN"] = token = "a-secret-of-some-length"
    server = project.background(*arguments)
    until(lambda: "Serving on" in server.output)
    health = requests.get(f"http://127.0.0.1:{port}/health", headers={"Authorization": f"Bearer {token}"})
    assert (program, health.status_code) == ("perdure", 200)


def test_episodes_are_capped_and_end_when_their_clients_leave(server):
    async def crowd():
        async with client(server.url) as first, client(server.url) as second:
            await second.reset()
            with pytest.raises(RuntimeError, match='There is no task "nope"'):
                await first.reset(task="nope")
            await first.reset()
            await first.step(tool_call("run_epochs", {"num_epochs": 1}))
            created = requests.post(
                f"{server.url}/mcp", json={"jsonrpc": "2.0", "method": "openenv/session/create", "id": 1}
            )
            assert "capacity" in created.json()["error"]["message"]
            return server.family()

    family = asyncio.run(crowd())
    assert family
    until(lambda: not any(map(alive, family)), 10)


def test_plain_http_starts_nothing_and_other_sites_are_turned_away(server):
    assert requests.post(f"{server.url}/reset", json={"task": "nope"}).status_code == 422
    answer = requests.post(f"{server.url}/step", json={"action": tool_call("run_epochs", {"num_epochs": 1})}).json()
    assert "Call reset first" in answer["observation"]["error"]["message"]
    for header in ({"Host": "example.test"}, {"Origin": "http://example.test"}, {"Origin": "null"}):
        assert requests.get(f"{server.url}/health", headers=header).status_code == 403
    assert requests.post(f"{server.url}/reset", data="x" * 100_000).status_code == 413


def test_any_address_but_loopback_needs_a_token(project):
    assert "Set PERDURE_TOKEN" in project.cli("agent", "serve", "--host", "0.0.0.0", status=2).stderr
    project.environment["PERDURE_TOKEN"] = token = "a-secret-of-some-length"

    async def reset(**options):
        async with client(server.url, **options) as env:
            return await env.reset()

    with serving(project, "--host", "0.0.0.0") as server:
        assert requests.get(f"{server.url}/health", headers={"Authorization": "Bearer wrong"}).status_code == 401
        with pytest.raises(ConnectionError, match="403"):
            asyncio.run(reset())
        assert asyncio.run(reset(headers={"Authorization": f"Bearer {token}"})).done is False


def test_an_mcp_client_that_leaves_in_mid_epoch_leaves_no_process(tmp_path):
    async def leave():
        before = set(psutil.Process().children(recursive=True))
        async with mcp_session(tmp_path, "--task", "easy_digits") as (_, call):
            await call("configure_training", {"batch_size": 1})
            training = asyncio.create_task(call("run_epochs", {"num_epochs": 20}))
            await asyncio.to_thread(until, lambda: list(tmp_path.glob("episodes/*/runs/*/*/attempts/0001")))
            training.cancel()
            return set(psutil.Process().children(recursive=True)) - before

    family = asyncio.run(leave())
    assert len(family) == 3, "the server, its fork server and the worker"
    until(lambda: not any(map(alive, family)), 10)


def test_an_assistant_reads_and_steers_the_users_own_run(project):
    driver = project.f(tables="[config]\nsteps = 5000").start(faults={"pace": 0.02})
    until(lambda: any(run.step for run in project.runs()))

    async def assist():
        async with mcp_session(project.root, "--campaign", "c.toml") as (_, call):
            listed, run = await call("list_runs", {}), {"run": "default"}
            assert (listed["runs"][0]["state"], list(listed["steerable"])) == ("running", ["lr"])
            assert "a number from 0" in (await call("steer_run", run | {"values": {"lr": -1}}))["error"]
            steered = (await call("steer_run", run | {"values": {"lr": 0.5}}))["step"]
            saved = (await call("save_run", run))["step"]
            rows = (await call("get_metrics", run | {"rows": 2, "until_step": saved}))["rows"]
            assert [row["step"] for row in rows] == [saved - 1, saved]
            paused = (await call("pause_run", run))["step"]
            assert f"paused at step {paused}" in (await call("get_logs", run))["text"]
            assert (await call("fork_run", run | {"at": 1, "values": {"steps": 2}}))["name"] == "default@1,steps=2"
            assert await call("resume_run", run) == await call("stop_run", run) == {"step": paused}
            return steered, await call("get_run", run)

    steered, run = asyncio.run(assist())
    assert {"command": "steer", "step": steered, "values": {"lr": 0.5}, "by": "mcp"}.items() <= run["changes"][
        0
    ].items()
    driver.wait(1)


def test_the_rule_based_baseline_plays_a_whole_episode(project):
    result = json.loads(project.cli("agent", "play", "--task", "easy_digits").stdout)
    assert_keys("agent play", result)
    assert (result["current_epoch"], result["test_accuracy"] > 0.96) == (60, True)


def test_a_model_plays_through_an_openai_compatible_endpoint(project):
    calls = [None, ("run_epochs", "{not json"), ("run_epochs", '{"num_epochs": 12}'), ("submit_model", "")]
    seen = []

    class Endpoint(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            seen.append(
                json.loads(self.rfile.read(int(self.headers["Content-Length"])))
                | {"key": self.headers["Authorization"]}
            )
            call, message = calls[len(seen) - 1], {"role": "assistant", "content": "Thinking."}
            if call:
                message["tool_calls"] = [
                    {"id": "c", "type": "function", "function": {"name": call[0], "arguments": call[1]}}
                ]
            self.send_response(200)
            self.send_header("Content-Type", "application/json")
            self.end_headers()
            self.wfile.write(json.dumps({"choices": [{"message": message}]}).encode())

    project.environment["OPENAI_API_KEY"] = "made-up-key"
    with http.server.HTTPServer(("127.0.0.1", 0), Endpoint) as endpoint:
        threading.Thread(target=endpoint.serve_forever, daemon=True).start()
        flags = ["--model", "scripted", "--base-url", f"http://127.0.0.1:{endpoint.server_port}/v1"]
        result = json.loads(project.cli("agent", "play", *flags).stdout)
        endpoint.shutdown()
    assert (result["agent"], result["actions"], result["current_epoch"]) == ("scripted", 2, 12)
    assert (seen[0]["key"], len(seen[0]["tools"])) == ("Bearer made-up-key", 6)
    answers = [json.loads(message["content"]) for message in seen[-1]["messages"] if message["role"] == "tool"]
    assert ("error" in answers[0], answers[1]["current_epoch"]) == (True, 12)
