"""Finds a Python controller's description. It runs the program's top level, so it runs in a jail.

The argument's type is what the program passes to `get_arg`.
"""

import ast
import codeop
import importlib
import sys
from types import ModuleType
from typing import Any

import msgspec

from vllm_aici.errors import ControllerError
from vllm_aici.protocol import Entry, Program
from vllm_aici.registry.description import Description, describe_argument
from vllm_aici.runtimes.python_sources import Sources

# These need shared libraries, which cannot be loaded once the jail has closed.
importlib.import_module("pyaici.server")
importlib.import_module("pyaici.guards")


def describe_program(request: bytes) -> bytes:
    """From a packed `Program` to its `Description` as JSON."""
    sources = Sources(msgspec.msgpack.decode(request, type=Program))
    tree = ast.parse(sources.files[sources.main], sources.main)
    description = Description("python", ast.get_docstring(tree) or "")
    if expression := next(filter(None, map(_argument_type, ast.walk(tree))), None):
        argument_type = _evaluate(expression, tree, sources)
        description.fields, description.schema = describe_argument(argument_type)
    return msgspec.json.encode(description)


def check_argument(request: bytes) -> bytes:
    """From a packed `Entry` to what is wrong with its argument, if anything."""
    entry = msgspec.msgpack.decode(request, type=Entry)
    sources = Sources(entry.program)
    tree = ast.parse(sources.files[sources.main], sources.main)
    if expression := next(filter(None, map(_argument_type, ast.walk(tree))), None):
        try:
            msgspec.json.decode(
                entry.arg.strip() or "{}", type=_evaluate(expression, tree, sources)
            )
        except msgspec.DecodeError as error:
            return str(error).encode()
        except (RuntimeError, TypeError, ControllerError):
            pass  # only a run can tell
    return b""


def _argument_type(node: ast.AST) -> ast.expr | None:
    match node:
        case ast.Call(ast.Attribute(attr="get_arg") | ast.Name("get_arg"), arguments, keywords):
            return next(iter([*arguments, *(keyword.value for keyword in keywords)]), None)
    return None


def _evaluate(expression: ast.expr, tree: ast.Module, sources: Sources) -> Any:
    if sources.is_archive:
        sys.meta_path.insert(0, sources)
    main = sys.modules["__main__"] = ModuleType("__main__")
    compile_next: Any = codeop.Compile()  # it remembers `from __future__` imports
    failures = []
    for statement in tree.body:
        # There is no run, so `aici.start(...)` fails, as does any line that asks for the model.
        try:
            exec(compile_next(ast.Module([statement], []), sources.main, "exec"), vars(main))
        except (Exception, SystemExit) as error:
            failures.append(f"; line {statement.lineno} raised {type(error).__name__}: {error}")
    try:
        return eval(compile(ast.Expression(expression), sources.main, "eval"), vars(main))
    except NameError:
        raise ControllerError(
            f"its argument type, {ast.unparse(expression)}, is not defined at the top level"
            + "".join(failures[:-1][:1])  # the last is `start`
        ) from None
