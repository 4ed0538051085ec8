"""Describes the public surface of whichever version of the packages Python finds.

To record a release, unpack it and run this file with the release on the path:

    git archive RELEASE | tar x -C FOLDER && PYTHONPATH=FOLDER python tests/released/surface.py
"""

import argparse
import ast
import importlib
import inspect
import json
import re
import sys
import tempfile
import textwrap
from pathlib import Path

import msgspec

HERE = Path(__file__).parent
RECORD = HERE / "surface.json"
PACKAGES = "pyaici", "vllm_aici"
MODULES = [
    *("pyaici", "pyaici.ast_", "pyaici.client", "pyaici.errors", "pyaici.rest", "pyaici.results"),
    *("pyaici.server", "pyaici.server_native", "pyaici.testing"),
    *("vllm_aici.wire", "vllm_aici.guest.grammars"),
]
LIST_EXPORTS = """import * as aici from "aici";
import * as native from "_aici";
start(async () => aici.setResult({
  aici: Object.keys(aici), _aici: Object.keys(native), globalThis: Object.keys(globalThis),
}));"""


def recorded(part):
    return json.loads(RECORD.read_text())[part]


def parameters(function):
    """A signature without annotations. A default that is no literal is written `...`."""
    found = []
    for parameter in inspect.signature(function).parameters.values():
        default = parameter.default
        if default is not parameter.empty and not isinstance(default, str | int | float | None):
            default = ...
        found.append(parameter.replace(annotation=parameter.empty, default=default))
    return found


def python_names():
    """Each public name, with its signature if it has one."""
    names = {}
    for module in map(importlib.import_module, MODULES):
        for name in getattr(module, "__all__", None) or _defined_in(module):
            value = getattr(module, name)
            path = f"{module.__name__}:{name}"
            names[path] = _signature(value)
            if inspect.isclass(value):
                for member in members(value):
                    names[f"{path}.{member}"] = _signature(getattr(value, member, None))
    return names


def members(cls):
    """Its public methods, properties and fields, and what it sets on `self`."""
    names = set()
    for base in filter(_is_ours, cls.__mro__):
        names |= {*vars(base), *getattr(base, "__annotations__", ())}
        for node in ast.walk(ast.parse(textwrap.dedent(inspect.getsource(base)))):
            match node:
                case ast.Attribute(ast.Name("self"), name, ast.Store()):
                    names.add(name)
    return sorted(name for name in names if not name.startswith("_"))


def _is_ours(value):
    return (getattr(value, "__module__", None) or "").startswith(PACKAGES)


def _defined_in(module):
    source = inspect.getsource(module)
    return [
        name
        for name, value in vars(module).items()
        if not name.startswith("_")
        and (
            getattr(value, "__module__", None) == module.__name__
            or (name.isupper() and f"\n{name} = " in source)
        )
    ]


def _signature(value):
    if not (callable(value) and _is_ours(value)):
        return None
    try:
        return str(inspect.Signature(parameters(value)))
    except ValueError:  # a class with the constructor of a built-in one
        return None


def javascript_names():
    from pyaici import testing
    from vllm_aici.protocol import Program

    found = testing.run(Program("javascript", "main.js", LIST_EXPORTS.encode())).result
    return sorted(f"{module}.{name}" for module, names in found.items() for name in names)


def command_flags():
    """Of the `aici` command and its subcommands."""
    from pyaici import cli

    def flags(parser, path):
        for action in parser._actions:
            yield from (f"{path} {flag}" for flag in action.option_strings)
            if isinstance(action, argparse._SubParsersAction):
                for name, child in action.choices.items():
                    yield f"{path} {name}"
                    yield from flags(child, f"{path} {name}")

    return sorted({flag for name in cli._COMMANDS for flag in flags(cli._parser(name), "aici")})


def server_flags():
    from vllm_aici.config import Config, flag

    return [flag(field.name) for field in msgspec.structs.fields(Config)]


def run_program(case):
    """What a released program leaves behind, when it is sent inline."""
    from pyaici import testing
    from vllm_aici.protocol import Program

    path = HERE / "programs" / case["program"]
    language = {".py": "python", ".js": "javascript"}[path.suffix]
    options = {"arg": "", **case.get("options", {})}
    if not isinstance(options["arg"], str):
        options["arg"] = json.dumps(options["arg"])
    program = Program(language, f"controller{path.suffix}", path.read_bytes())
    result = testing.run(program, answer=lambda _: "Peru", **options)
    forks = [[fork.text, fork.finish_reason, fork.error] for fork in result.forks]
    outcome = {"forks": forks, "variables": result.variables, "result": result.result}
    return json.loads(json.dumps(outcome), parse_float=lambda text: round(float(text), 3))


def application(*flags):
    """vLLM's own, with no engine behind it."""
    from vllm.entrypoints.common.cli_args import make_arg_parser
    from vllm.entrypoints.launchers.app import build_app
    from vllm.plugins import load_general_plugins
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    load_general_plugins()
    with tempfile.TemporaryDirectory() as store:
        flags = [*flags, "--aici-store", store] if flags else []
        args = make_arg_parser(FlexibleArgumentParser()).parse_args(flags)
        return build_app(args, ("generate",))


def routes(app):
    return {f"{m} {route.path}" for route in app.routes for m in getattr(route, "methods", ())}


def main():
    from prometheus_client import REGISTRY

    from vllm_aici.api import metrics, run

    ours = routes(application("--plugin", "aici")) - routes(application())
    metrics.Metrics("model")
    cases = json.loads((HERE / "cases.json").read_text())
    surface = {
        "python": python_names(),
        "javascript": javascript_names(),
        "command_flags": command_flags(),
        "server_flags": server_flags(),
        "run_fields": list(run.RunRequest.__struct_fields__),
        # The playground's scripts are its own business.
        "routes": sorted(route for route in ours if not re.search(r"/aici/.", route)),
        "metrics": sorted(m.name for m in REGISTRY.collect() if m.name.startswith("vllm:aici")),
        "outcomes": [run_program(case) for case in cases],
    }
    RECORD.write_text(json.dumps(surface, indent=1, ensure_ascii=False) + "\n")
    print("recorded", Path(sys.modules["vllm_aici"].__file__).parent.parent)


if __name__ == "__main__":
    main()
