"""The platform's module, without torch."""

import ast
import multiprocessing
import re
import socket
from contextlib import ExitStack
from pathlib import Path

import pytest

from torchfix._base import system
from torchfix._base.system import PipeWakeup


@pytest.mark.parametrize("module", ["posix", "windows"])
def test_each_platform_defines_the_whole_interface(module):
    def defined(name):
        tree = ast.parse(Path(system.__file__).with_name(f"{name}.py").read_bytes())
        named = {n.name for n in tree.body if isinstance(n, (ast.FunctionDef, ast.ClassDef))}
        statements = (n for n in tree.body if isinstance(n, (ast.Assign, ast.AnnAssign)))
        names = (n for each in statements for n in ast.walk(each) if isinstance(n, ast.Name))
        return named | {node.id for node in names if isinstance(node.ctx, ast.Store)}

    sources = (path.read_text("utf-8") for path in Path(system.__file__).parents[1].rglob("*.py"))
    used = {name for source in sources for name in re.findall(r"(?<!`)\bsystem\.(\w+)", source)}
    assert len(used) > 10 and used - defined("system") <= defined(module)


def test_one_wait_takes_many_sockets_and_a_pipe():
    with ExitStack() as stack:
        pairs = [[*map(stack.enter_context, system.socket_pair())] for _ in range(100)]
        reader, writer = map(stack.enter_context, multiprocessing.Pipe(duplex=False))
        sources = [reader, *(near for near, _ in pairs)]
        assert system.readable(sources, 0.01) == []
        pairs[99][1].send(b"x")
        assert system.readable(sources, 30) == [pairs[99][0]]
        writer.send_bytes(b"x")
        assert system.readable(sources, 30) == [reader, pairs[99][0]]


def test_a_wake_up_stays_until_it_is_read():
    reader, writer = system.pipe()
    PipeWakeup(reader, writer).wake()
    assert system.readable([reader], 30) == system.readable([reader], 0) == [reader]
    reader.recv_bytes()
    assert system.readable([reader], 0) == []


@pytest.mark.skipif(hasattr(socket, "AF_UNIX"), reason="needs Windows")
def test_a_pair_of_sockets_that_do_not_lead_to_each_other_is_refused(monkeypatch):
    (one, spare), (other, second) = socket.socketpair(), socket.socketpair()
    monkeypatch.setattr(socket, "socketpair", lambda: (one, other))
    with spare, second, pytest.raises(ConnectionError, match="another process"):
        system.socket_pair()
