"""Turns a function, and all that it refers to, into the source of a controller.

The user's functions and classes travel as source, since the server's Python may be another
version. Other values are pickled, and what Python or an installed package provides is named.
`loader.py` is the other half, and describes the steps.
"""

import ast
import inspect
import io
import pickle
import sys
import threading
from collections import ChainMap
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from types import FunctionType, ModuleType
from typing import Any

import pyaici.server
from pyaici.errors import ShippingError
from pyaici.typed.definitions import Definition, is_users

Scope = Mapping[str, Any]
# In every sandbox, beside the standard library.
_PROVIDED = {"pyaici", "vllm_aici", "pydantic", "pydantic_core", "annotated_types", "msgspec"}
_PROVIDED |= {"typing_extensions", "jinja2", "markupsafe", "regex"}
_API = {id(getattr(pyaici.server, name)): name for name in pyaici.server.__all__}
# In some releases of Python 3.11, `ast.parse` raises `SystemError` if two threads are in it.
_parsing = threading.RLock()


class Marked:
    """A function whose outermost decorator is ours, and stays behind."""

    function: Callable[..., Any]
    scope: Scope  # the local names where it was defined


@dataclass
class Shipment:
    source: str
    fingerprint: str  # the same for the same program, wherever in its files it stands
    needs: dict[str, str]  # each package that a sandbox may lack, with what refers to it


def ship(program: Marked) -> Shipment:
    packer = _Packer(program.scope)
    with _parsing:
        entry = packer.define(program)
        while packer.postponed:
            packer.bind(*packer.postponed.pop())
    steps = "".join(f"    {step!r},\n" for step in packer.steps)
    source = f"from pyaici.typed.loader import serve\n\nserve({entry}, [\n{steps}])\n"
    source = f"{_help(program.function)!r}\n{source}"
    placeless = [(*s[:3], *s[5:]) if s[0] == "define" else s for s in packer.steps]
    return Shipment(source, repr(placeless), packer.needs)


def _help(function: Callable[..., Any]) -> str:
    """The module's docstring, which `aici describe` prints."""
    names = ", ".join(f"`{name}`" for name in inspect.signature(function).parameters)
    summary = inspect.getdoc(function) or f"The typed program `{function.__name__}`."
    return f"{summary}\n\nIts argument is a JSON object with {names}." if names else summary


class _NotYet(Exception):
    """A value refers to a definition that is waiting for it."""


class _Packer:
    def __init__(self, scope: Scope) -> None:
        self.steps: list[tuple[Any, ...]] = []
        self.needs: dict[str, str] = {}
        self.postponed: list[tuple[int, str, Any, Definition]] = []
        self._scope = scope
        self._numbers: dict[int, int] = {}  # the step that makes each object, by its id
        self._under_way: set[int] = set()
        self._namespaces: dict[int, int] = {}
        self._bound: set[tuple[int, str]] = set()
        self._keep: list[Any] = []  # so that no id is used twice

    def define(self, value: Any) -> int:
        """Add the steps that define a function or a class. Return the number of the last."""
        is_marked = isinstance(value, Marked)
        if is_marked:
            self._scope = ChainMap(dict(self._scope), dict(value.scope))
            value = value.function
        if id(value) in self._numbers:
            return self._numbers[id(value)]
        if id(value) in self._under_way:
            raise _NotYet
        target = value if isinstance(value, type) else inspect.unwrap(value)
        definition = Definition.of(target)
        outside, namespace = self._outside(target)
        decorators = [d for d in definition.node.decorator_list if not _marks(d, outside)]
        if target is not value and not decorators:
            raise ShippingError(f"{definition.place}: wrap {target.__name__} with @ above its def")
        at_once, later = definition.outside_names(decorators)
        self._under_way.add(id(value))
        try:
            for name in (*at_once, *later):
                # A dataclass looks `ClassVar` up at once, even in an annotation that is a string.
                is_plain = getattr(outside.get(name), "__module__", "") in ("typing", "dataclasses")
                if name in outside and (name in at_once or is_plain):
                    self.bind(namespace, name, outside[name], definition)
        finally:
            self._under_way.remove(id(value))
        line, text = definition.source(decorators)
        place = definition.shown_filename, line, text, definition.lazy_annotations
        number = self._add(value, "define", namespace, target.__name__, *place)
        for name in later:
            if name in outside:
                try:
                    self.bind(namespace, name, outside[name], definition)
                except _NotYet:
                    self.postponed.append((namespace, name, outside[name], definition))
        return number

    def bind(self, namespace: int, name: str, value: Any, user: Definition) -> None:
        where = f"`{name}` ({user.place})"
        if isinstance(value, ModuleType):
            number = self._module(value, user.attributes_of(name), user, where)
        elif (namespace, name) in self._bound:
            return
        else:
            number = self._value(value, where)
        if (namespace, name) not in self._bound:
            self._bound.add((namespace, name))
            self.steps.append(("bind", namespace, name, number))

    def _module(
        self, module: ModuleType, chains: set[tuple[str, ...]], user: Definition, where: str
    ) -> int:
        """Of a user's module, only the attributes that are read."""
        is_folder = hasattr(module, "__path__") and not getattr(module, "__file__", None)
        own = is_users(module) or is_folder
        namespace = self._namespace(vars(module))
        if id(module) not in self._numbers:
            if own:
                self._add(module, "namespace", namespace)
            else:
                self._need(module.__name__, where)
                self._add(module, "import", module.__name__)
        for name in sorted({chain[0] for chain in chains if chain}):
            value = vars(module).get(name)
            if isinstance(value, ModuleType):
                rest = {chain[1:] for chain in chains if chain[:1] == (name,)}
                number = self._module(value, rest, user, where)
                if own:
                    self.steps.append(("bind", namespace, name, number))
            elif own and name in vars(module):
                self.bind(namespace, name, value, user)
        return self._numbers[id(module)]

    def _value(self, value: Any, where: str) -> int:
        if _is_defined_by_user(value):
            return self.define(value)
        if id(value) not in self._numbers:
            packer = self

            class Pickler(pickle.Pickler):
                def persistent_id(self, part: Any) -> Any:
                    return packer._reference(part, where)

                def reducer_override(self, part: Any) -> Any:
                    if isinstance(part, type) and _is_inner_class(part):
                        return getattr, (packer._outer_class(part), part.__name__)
                    if isinstance(part, io.IOBase | ModuleType):
                        raise TypeError(f"it holds {part!r}")
                    return NotImplemented

            try:
                Pickler(data := io.BytesIO(), protocol=4).dump(value)
            except (TypeError, AttributeError, ValueError, pickle.PicklingError) as error:
                raise ShippingError(f"{where} cannot be sent to the server: {error}") from None
            self._add(value, "unpickle", data.getvalue())
        return self._numbers[id(value)]

    def _reference(self, part: Any, where: str) -> Any:
        if type(part) in (set, frozenset):  # in an order that does not change with the process
            return type(part), sorted(part, key=repr)
        if _is_defined_by_user(part):
            return self.define(part)
        if callable(part) and id(part) in _API:  # its own module is not a public name
            return _API[id(part)]
        module = getattr(part if callable(part) else type(part), "__module__", None)
        if isinstance(module, str) and not is_users(sys.modules.get(module)):
            self._need(module, where)
        return None

    def _outer_class(self, inner: type) -> Any:
        first, *rest = inner.__qualname__.rpartition("<locals>.")[2].split(".")[:-1]
        outer = self._outside(inner)[0][first]
        for name in rest:
            outer = getattr(outer, name)
        return outer

    def _need(self, module: str, where: str) -> None:
        package = module.partition(".")[0]
        if package not in _PROVIDED and package not in sys.stdlib_module_names:
            self.needs.setdefault(package, where)

    def _outside(self, target: Any) -> tuple[Scope, int]:
        """The names that a definition sees, and the namespace that will hold them."""
        if isinstance(target, type):
            module, cells = getattr(sys.modules.get(target.__module__), "__dict__", {}), {}
        else:
            module, cells = target.__globals__, _cells(target)
        if "<locals>" not in target.__qualname__:
            return module, self._namespace(module)
        return {**module, **self._scope, **cells}, self._namespace(target)

    def _namespace(self, owner: object) -> int:
        self._keep.append(owner)
        return self._namespaces.setdefault(id(owner), len(self._namespaces))

    def _add(self, value: Any, *step: Any) -> int:
        self._keep.append(value)
        self._numbers[id(value)] = len(self.steps)
        self.steps.append(step)
        return len(self.steps) - 1


def _is_defined_by_user(value: Any) -> bool:
    if isinstance(value, type):
        return is_users(sys.modules.get(value.__module__)) and not _is_inner_class(value)
    if callable(value) and "__wrapped__" in getattr(value, "__dict__", ()):
        value = inspect.unwrap(value) if not inspect.ismethod(value) else None
    return isinstance(value, FunctionType) and is_users(sys.modules.get(value.__module__))


def _is_inner_class(kind: type) -> bool:
    name = kind.__qualname__.rpartition("<locals>.")[2]
    return "." in name and "[" not in name and is_users(sys.modules.get(kind.__module__))


def _cells(function: FunctionType) -> dict[str, Any]:
    cells = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        try:
            cells[name] = cell.cell_contents
        except ValueError:  # not assigned yet
            continue
    return cells


def _marks(decorator: ast.expr, outside: Scope) -> bool:
    """Whether it is `@program`, under any name, with or without options."""
    first, *rest = ast.unparse(getattr(decorator, "func", decorator)).split(".")
    found = outside.get(first)
    for name in rest:
        found = getattr(found, name, None)
    return getattr(found, "makes_programs", False)
