"""What listens between the nodes of a run takes nothing from a stranger."""

import contextlib
import os
import pickle
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from harness import until
from perdure.worker import network
from perdure.worker.work import Failure

pytestmark = pytest.mark.usefixtures("loopback_only")

SECRET, HERE = "the run's secret", "127.0.0.1"


@pytest.fixture
def listener():
    """For channels 1 and 2, served in the background."""
    over = threading.Event()

    def serve():
        while not over.is_set():
            listener.serve(0.01)

    with contextlib.closing(network.Listener(SECRET, [1, 2])) as listener, ThreadPoolExecutor() as pool:
        serving = pool.submit(serve)
        yield listener
        over.set()
        serving.result()


def stranger(listener):
    return socket.create_connection((HERE, listener.port), 60)


def all_it_is_told(connection):
    told = b""
    with contextlib.suppress(ConnectionResetError):
        while part := connection.recv(1000):
            told += part
    return told


def assert_a_node_gets_in(listener):
    assert listener.missing() == [1, 2]
    with network.connect([HERE], listener.port, SECRET, 2) as node:
        until(lambda: listener.missing() == [1])
        with listener.take(2) as taken:
            node.sendall(b"hello")
            assert taken.recv(100) == b"hello"


class Touch:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


def test_what_a_stranger_sends_is_not_read_and_it_learns_only_a_random_number(listener, tmp_path):
    challenges = set()
    for words in (pickle.dumps(Touch(tmp_path / "owned")), b'{"together": true}\n' * 9, os.urandom(68), b"x", b""):
        with stranger(listener) as connection:
            challenges.add(connection.recv(1000))
            connection.sendall(words)
            with contextlib.suppress(OSError):
                connection.shutdown(socket.SHUT_WR)
            assert all_it_is_told(connection) == b""
    assert ([len(challenge) for challenge in challenges], list(tmp_path.iterdir())) == ([32] * 5, [])
    assert_a_node_gets_in(listener)


@pytest.mark.parametrize(("secret", "channel"), [("another run's secret", 1), (SECRET, 3)])
def test_another_secret_and_an_unknown_channel_are_turned_away(listener, secret, channel):
    with pytest.raises(Failure, match=r"cannot reach rank 0 on port \d+ \(127.0.0.1: the connection was closed\)"):
        network.connect([HERE], listener.port, secret, channel)
    assert_a_node_gets_in(listener)


def test_strangers_that_say_nothing_keep_no_node_out(listener, monkeypatch):
    monkeypatch.setattr(network, "MAX_UNPROVEN", 4)
    with contextlib.ExitStack() as stack:
        oldest, *_ = (stack.enter_context(stranger(listener)) for _ in range(10))
        assert len(all_it_is_told(oldest)) == 32
        assert_a_node_gets_in(listener)


def test_one_who_stands_between_a_node_and_rank_0_is_believed_by_neither(listener):
    with socket.create_server((HERE, 0)) as middle, ThreadPoolExecutor() as pool:
        node = pool.submit(network.connect, [HERE], middle.getsockname()[1], SECRET, 1)
        for _ in range(2):  # A node tries each address twice.
            with middle.accept()[0] as from_node, stranger(listener) as to_rank_0:
                from_node.sendall(to_rank_0.recv(32, socket.MSG_WAITALL))
                to_rank_0.sendall(answer := from_node.recv(68, socket.MSG_WAITALL))
                assert all_it_is_told(to_rank_0) == b""
                from_node.sendall(answer[-32:])
        with pytest.raises(Failure, match="the process at that address does not know the run's secret"):
            node.result()
    assert_a_node_gets_in(listener)
