"""Programs written against the last release keep working. Add to its surface; take nothing away."""

import inspect
import json
import pkgutil

import pytest

from tests.released import surface
from vllm_aici.api.service import RunRequest

CASES = json.loads((surface.HERE / "cases.json").read_text())
P = inspect.Parameter


def parse(signature):
    return surface.parameters(eval(f"lambda {signature[1:-1]}: None"))


def broken_calls(old, new):
    """Why some call that the parameters `old` took would fail or change under `new`."""
    by_name = {parameter.name: parameter for parameter in new}
    kinds = {parameter.kind for parameter in new}
    for position, was in enumerate(old):
        now = by_name.get(was.name)
        if was.kind in (P.VAR_POSITIONAL, P.VAR_KEYWORD):
            if was.kind not in kinds:
                yield f"{was} is gone"
        elif now is None:
            yield f"{was.name} is gone"
        elif was.kind != P.KEYWORD_ONLY and (now.kind != was.kind or new.index(now) != position):
            yield f"{was.name} has moved"
        elif was.default is not P.empty and now.default != was.default:
            yield f"{was} is now {now}"
    for now in new:
        is_required = now.default is P.empty and now.kind not in (P.VAR_POSITIONAL, P.VAR_KEYWORD)
        if is_required and now.name not in {was.name for was in old}:
            yield f"{now.name} is new and required"


@pytest.mark.parametrize(
    ("new", "is_broken"),
    [
        ("(a, b=1, *, c=2)", False),
        ("(a=0, b=1, d=3, *, e=4, c=2)", False),
        ("(a, d=3, b=1, *, c=2)", True),
        ("(a, *, b=1, c=2)", True),
        ("(a, b=5, *, c=2)", True),
        ("(a, b=1)", True),
        ("(a, b=1, *, c=2, d)", True),
    ],
)
def test_the_comparison_of_signatures(new, is_broken):
    assert bool(list(broken_calls(parse("(a, b=1, *, c=2)"), parse(new)))) == is_broken


def test_python_names_and_signatures():
    faults = []
    for path, signature in surface.recorded("python").items():
        module, _, name = path.partition(":")
        owner, _, member = name.partition(".")
        try:
            value = pkgutil.resolve_name(f"{module}:{owner}")
            if member and member not in surface.members(value):
                getattr(value, member)
        except AttributeError:
            faults.append(f"{path} is gone")
            continue
        if signature:
            now = surface.parameters(getattr(value, member) if member else value)
            faults += [f"{path}: {why}" for why in broken_calls(parse(signature), now)]
    assert faults == []


@pytest.mark.parametrize(
    ("part", "find"),
    [
        ("javascript", surface.javascript_names),
        ("command_flags", surface.command_flags),
        ("server_flags", surface.server_flags),
        ("run_fields", lambda: RunRequest.__struct_fields__),
    ],
)
def test_no_name_is_gone(part, find):
    released = set(surface.recorded(part))
    assert released and released - set(find()) == set()


@pytest.mark.parametrize("index", range(len(CASES)), ids=[case["program"] for case in CASES])
def test_a_released_program_gives_what_it_gave(index):
    assert surface.run_program(CASES[index]) == surface.recorded("outcomes")[index]


def test_every_released_program_has_a_case():
    programs = {path.name for path in (surface.HERE / "programs").glob("*.[pj][ys]")}
    assert programs == {case["program"] for case in CASES}
