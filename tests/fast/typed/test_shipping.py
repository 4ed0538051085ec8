"""What a typed program takes with it to the sandbox."""

import ast
import functools
import re
import subprocess
import sys
import textwrap
import threading
import time
from collections import Counter as Tally
from concurrent.futures import ThreadPoolExecutor, wait
from decimal import Decimal
from typing import Annotated, Optional

import httpx
import numpy as np
import pydantic
import pytest

import pyaici
from pyaici.server import FixedTokens
from pyaici.typed.shipping import ship

WORD = re.compile(r"\w+")
PRICES = {"tea": Decimal("1.5"), "tags": {"b", "a"}}
Short = Annotated[str, pydantic.Field(max_length=3)]
LOCK = threading.Lock()


class Tree(pydantic.BaseModel):
    class Leaf(pydantic.BaseModel):
        label: Short

    leaf: Leaf
    forest: Optional["Forest"] = None

    def depth(self):
        return 1 + (max(tree.depth() for tree in self.forest.trees) if self.forest else 0)


class Forest(pydantic.BaseModel):
    trees: list[Tree]


DEFAULT_LEAF = Tree.Leaf(label="x")


@functools.cache
def is_even(number):
    return number == 0 or is_odd(number - 1)


def is_odd(number):
    return number != 0 and is_even(number - 1)


@pyaici.program(max_tokens=50)
async def shout(text: str) -> str:
    await FixedTokens(text.upper())
    return text.upper()


@pyaici.program
async def survey(tree: Tree, *, text: str = "a b a") -> list:
    return [
        tree.depth(),
        is_even(7),
        Tally(WORD.findall(text)),
        [str(PRICES["tea"] * 2), sorted(PRICES["tags"])],
        isinstance(DEFAULT_LEAF, type(tree.leaf)),
        await shout(
            """a
            b"""
        ),
    ]


def test_it_takes_all_that_it_refers_to():
    tree = Tree(leaf=DEFAULT_LEAF, forest=Forest(trees=[Tree(leaf=DEFAULT_LEAF)]))
    text = "A\n            B"
    assert survey.test(tree) == [2, False, {"a": 2, "b": 1}, ["3.0", ["a", "b"]], True, text]


def test_arguments_are_checked_in_the_client():
    with pytest.raises(ValueError, match="the argument `text` does not fit"):
        shout.test(5)
    with pytest.raises(TypeError, match="missing a required argument"):
        shout.test()


def test_an_exception_shows_the_users_file_and_line():
    def divide(number):
        return 1 / number

    @pyaici.program
    async def fail() -> float:
        return divide(0)

    with pytest.raises(pyaici.ControllerFailed) as failure:
        fail.test()
    line = divide.__code__.co_firstlineno + 1
    assert f'test_shipping.py", line {line}, in divide\n    return 1 / number' in str(failure.value)
    assert "program.py" not in str(failure.value)


def test_running_out_of_tokens_is_not_a_result_of_none():
    @pyaici.program(max_tokens=3)
    async def find() -> str | None:
        await FixedTokens("more than three")
        await FixedTokens("tokens")
        return "found"

    with pytest.raises(pyaici.AiciError, match=r"ran out of tokens.* after 3 .* context"):
        find.test()


def test_threads_ship_programs_one_at_a_time(monkeypatch):
    @pyaici.program
    async def grow(tree: Tree) -> int:
        return tree.depth()

    alone, parse = threading.Lock(), ast.parse

    def fragile(*args, **kwargs):
        assert alone.acquire(blocking=False)
        time.sleep(0.01)
        alone.release()
        return parse(*args, **kwargs)

    with monkeypatch.context() as patch, ThreadPoolExecutor(4) as pool:
        patch.setattr(ast, "parse", fragile)
        shipments = [pool.submit(ship, grow) for _ in range(4)]
        wait(shipments, timeout=60)
    assert len({shipment.result().source for shipment in shipments}) == 1


def test_a_warning_reaches_the_caller():
    @pyaici.program
    async def forgetful() -> int:
        FixedTokens("a")
        return 1

    with pytest.warns(RuntimeWarning, match="FixedTokens.*await"):
        assert forgetful.test() == 1


def test_a_result_of_another_type_is_an_error():
    @pyaici.program
    async def wrong() -> int:
        return "twelve"

    with pytest.raises(pyaici.ControllerFailed, match="Expected `int`"):
        wrong.test()


def test_what_cannot_be_shipped_is_named():
    unnamed = lambda: 1  # noqa: E731

    async def locks():
        return LOCK

    async def fetches():
        return httpx.get

    async def calls():
        return unnamed()

    for function, message in [
        (locks, r"`LOCK` \(.*test_shipping.py, line \d+\) cannot be sent"),
        (fetches, "needs the package httpx"),
        (calls, "source of .*<lambda> cannot be found"),
    ]:
        with pytest.raises(pyaici.ShippingError, match=message):
            pyaici.program(function).test()


def test_an_operator_can_allow_numpy():
    @pyaici.program
    async def solve(values: list[float]) -> list[float]:
        noise = np.random.default_rng(0).normal(size=2) * 0
        return (np.linalg.solve(np.diag([2.0, 4.0]), values) + np.fft.fft(noise).real).tolist()

    assert solve.test([2, 2], allow_import="numpy") == [1, 0.5]
    with pytest.raises(pyaici.ShippingError, match="allow_import=numpy"):
        solve.test([2, 2])
    with pytest.raises(RuntimeError, match="--aici-allow-import: cannot import no_such"):
        shout.test("a", allow_import="no_such")


def test_a_script_with_its_own_modules_and_lazy_annotations(tmp_path):
    files = {
        "shapes/__init__.py": "",
        "shapes/box.py": """
            from __future__ import annotations
            import dataclasses, httpx
            from typing import ClassVar

            @dataclasses.dataclass
            class Box:
                sides: ClassVar[int] = 6
                lid: Lid

            @dataclasses.dataclass
            class Lid:
                width: int
        """,
        "main.py": """
            import httpx, pyaici, pyaici.server, shapes.box

            @pyaici.program
            async def make() -> shapes.box.Box:
                return await pyaici.server.gen(shapes.box.Box)

            if __name__ == "__main__":
                print(make.test(script='{"lid": {"width": 3}}'))
        """,
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(textwrap.dedent(text), "utf-8-sig", newline="\r\n")
    done = subprocess.run([sys.executable, tmp_path / "main.py"], capture_output=True, timeout=120)
    assert done.stdout == b"Box(lid=Lid(width=3))\n", done.stderr.decode()


def test_notebook_cells():
    script = """
        from IPython.core.interactiveshell import InteractiveShell
        shell = InteractiveShell.instance()
        for cell in [
            "import pydantic, pyaici, pyaici.server as aici",
            "class Point(pydantic.BaseModel):\\n    old: int",
            "%pwd\\nclass Point(pydantic.BaseModel):\\n    x: int",
            "@pyaici.program\\nasync def read() -> Point:\\n    return await aici.gen(Point)",
            "print('got', repr(read.test(script='{\\"x\\": 4}')))",
        ]:
            shell.run_cell(cell).raise_error()
    """
    command = [sys.executable, "-c", textwrap.dedent(script)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert "got Point(x=4)" in done.stdout, done.stdout + done.stderr
