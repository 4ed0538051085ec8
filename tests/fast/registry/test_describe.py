"""A controller's description, from its own source."""

import io
import json
import zipfile

import pytest

import pyaici
from pyaici.cli import main
from pyaici.typed.shipping import ship
from vllm_aici.config import Config
from vllm_aici.errors import Refusal
from vllm_aici.protocol import Entry, Program
from vllm_aici.registry import Registry
from vllm_aici.registry.description import Field

SOURCE = '''\
"""Greets people.

Politely."""
from __future__ import annotations
from typing import Annotated, Literal
from msgspec import Meta, Struct, field
import pyaici.server as aici

SPACE = aici.tokenize(" ")
print("a line that nobody sees")

class Options(Struct):
    people: Annotated[list[Person], Meta(description="Whom to greet")]
    times: Annotated[int, Meta(ge=1, le=9, description="How often \\x1b[2J")] = 2
    tone: Literal["cold", "warm"] = "warm"
    end: Annotated[str, Meta(description="The last word")] | None = None
    marks: list[str] = field(default_factory=lambda: ["!", "?"])

class Person(Struct):
    name: str
    friends: list[Person] = []

async def main():
    aici.get_arg(Options)

aici.start(main())
'''


@pytest.fixture
def registry(tmp_path):
    return Registry(Config(store=str(tmp_path / "store")))


def describe(registry, data, filename="a.py"):
    return registry.describe(registry.upload(data, filename)[0])


def test_an_upload_is_described_by_its_docstring_and_argument_type(registry):
    description = describe(registry, b"\xef\xbb\xbf" + SOURCE.replace("\n", "\r\n").encode())
    assert description.help == "Greets people.\n\nPolitely."
    assert description.fields == [
        Field("people", "list of object", True, None, "Whom to greet"),
        Field("people[].name", "string", True, None, ""),
        Field("people[].friends", "list of object", False, "[]", ""),
        Field("times", "integer (at least 1, at most 9)", False, "2", "How often \x1b[2J"),
        Field("tone", '"cold" or "warm"', False, '"warm"', ""),
        Field("end", "string or null", False, "null", "The last word"),
        Field("marks", "list of string", False, '["!", "?"]', ""),
    ]
    assert description.schema["$defs"]["Options"]["required"] == ["people"]


def test_the_type_may_be_a_dataclass_from_another_file_of_a_zip(registry):
    archive = io.BytesIO()
    with zipfile.ZipFile(archive, "w") as files:
        files.writestr("main.py", "from kinds import *\nget_arg(schema=Arg)")
        files.writestr(
            "kinds.py",
            "from pyaici.server import get_arg\nimport dataclasses\n"
            "@dataclasses.dataclass\nclass Arg:\n    n: int = 3",
        )
    assert describe(registry, archive.getvalue()).fields == [Field("n", "integer", False, "3", "")]


def test_the_top_level_runs_in_the_jail(registry, tmp_path):
    source = f"open({str(tmp_path / 'made')!r}, 'w')\n{SOURCE}".replace("from __future__", "#")
    with pytest.raises(Refusal, match=r"Options, is not defined at the top level; line 1 raised"):
        describe(registry, source.encode())
    assert not (tmp_path / "made").exists()


def test_names_without_an_argument_type(registry):
    for name in "none", "pyctrl", "jsctrl":
        assert registry.describe(name).schema is None
    with pytest.raises(Refusal, match="unknown controller 'nope'"):
        registry.describe("nope")


def test_the_command_prints_the_fields(tmp_path, capsys):
    (tmp_path / "greet.py").write_text(SOURCE)
    assert main(["describe", "--local", str(tmp_path / "greet.py")]) == 0
    printed = capsys.readouterr().out
    assert "  people: list of object; required\n      Whom to greet\n" in printed
    assert "; default 2\n      How often \\x1b[2J\n" in printed
    assert main(["describe", "--local", "--json", "classify"]) == 0
    assert json.loads(capsys.readouterr().out)["fields"][0]["name"] == "labels"


@pyaici.program
async def shout(text: str, times: int = 1) -> str:
    """Says it louder."""
    return text.upper() * times


def test_a_typed_program_has_its_docstring_and_parameters(registry):
    description = describe(registry, ship(shout).source.encode())
    assert description.help.startswith("Says it louder.") and "`text`, `times`" in description.help


def test_a_program_may_use_the_guards_at_its_top_level(registry):
    assert "kinds" in [field.name for field in registry.describe("redact").fields]
    for arg, cause in [('{"kinds": ["keys"]}', "'keys'"), ('{"regexes": ["("]}', "`regexes` has")]:
        with pytest.raises(Refusal, match=f"invalid argument: .*{cause}"):
            registry.check_argument(Entry(*registry.resolve("redact", arg)))
    registry.check_argument(Entry(*registry.resolve("redact", r'{"regexes": ["\\p{L}\\d+"]}')))


CHECKED_BY_A_LIBRARY = """\
import dataclasses
import pyaici.server as aici
{header}

@dataclasses.dataclass
class Arg:
    text: str

    def __post_init__(self):
        if not ({test}):
            raise ValueError("it is not a number")

aici.get_arg(Arg)
"""


@pytest.mark.parametrize(
    ("header", "test"),
    [
        (
            "import pydantic\nclass Number(pydantic.BaseModel):\n    n: int | str",
            "Number.model_validate_json('{\"n\": %s}' % self.text.replace('x', '\"\"')).n",
        ),
        ("import jinja2.nativetypes as j", "j.NativeTemplate('{{ t | int }}').render(t=self.text)"),
        ("import regex", "regex.fullmatch(r'\\p{N}', self.text)"),
        (
            "import pyaici.server_native, annotated_types",
            "annotated_types.Ge(0) and self.text < 'a'",
        ),
        ("import numpy", "numpy.char.isdigit(self.text)"),
    ],
    ids=["pydantic", "jinja2", "regex", "pyaici", "allowed"],
)
def test_an_argument_type_may_use_what_a_run_can_import(tmp_path, header, test):
    allowed = "numpy" if "numpy" in header else ""
    registry = Registry(Config(store=str(tmp_path / "store"), allow_import=allowed))
    source = CHECKED_BY_A_LIBRARY.format(header=header, test=test).encode()
    assert [field.name for field in describe(registry, source).fields] == ["text"]
    program = Program("python", "a.py", source)
    registry.check_argument(Entry(program, '{"text": "1"}'))
    with pytest.raises(Refusal, match="invalid argument: it is not a number"):
        registry.check_argument(Entry(program, '{"text": "x"}'))


def test_presets_are_checked_with_the_packages_that_the_server_allows(tmp_path, capsys):
    source = CHECKED_BY_A_LIBRARY.format(
        header="import numpy", test="numpy.char.isdigit(self.text)"
    )
    entry = {"name": "pyctrl", "arg": source, "input": {"text": "x"}}
    (file := tmp_path / "presets.json").write_text(json.dumps({"p": [entry]}))
    flags = "--store", str(tmp_path / "store"), "--allow-import", "numpy"
    assert main(["presets", "check", str(file), *flags]) != 0
    assert "it is not a number" in capsys.readouterr().err
