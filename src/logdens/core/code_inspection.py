"""Which names a function's bytecode uses, and whether an object's code belongs to the user or to a library."""

import dis
import functools
import itertools
import os
import site
import sys
import sysconfig
import types
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

# Methods that add to a container and return nothing that a density could depend on.
APPEND_METHODS = frozenset({"append", "extend", "add"})
CONSTRUCTORS = frozenset({"__new__", "__init__", "__post_init__"})
_LIBRARY_DIRECTORIES = tuple(
    directory + os.sep
    for directory in (
        sysconfig.get_path("stdlib"),
        *site.getsitepackages(),
        site.getusersitepackages(),
        os.path.dirname(os.path.dirname(__file__)),
    )
)


type _Definition = Callable[..., object] | types.ModuleType


@dataclass(frozen=True)
class NameUsage:
    """The names in a code object and in the functions that it defines."""

    globals: frozenset[str] = frozenset()
    attributes: frozenset[str] = frozenset()  # String constants are included, for `getattr` and dict keys.
    read: frozenset[str] = frozenset()  # Variables and attributes that are loaded other than for an append.
    appended: frozenset[str] = frozenset()
    assigned: frozenset[str] = frozenset()  # Globals and attributes, outside constructors.
    imports: frozenset[str] = frozenset()

    def __or__(self, other: "NameUsage") -> "NameUsage":
        return NameUsage(*map(frozenset.union, vars(self).values(), vars(other).values()))

    def is_append_only(self, name: str) -> bool:
        """Whether the container called `name` is only an output, such as a log that a debug callback writes."""
        return name in self.appended and name not in self.read


@functools.lru_cache(maxsize=1024)
def get_name_usage(code: types.CodeType) -> NameUsage:
    """Scan the bytecode of `code` and of its nested functions."""
    instructions = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]

    def select_names(*operations: str) -> frozenset[str]:
        return frozenset(step.argval for step in instructions if step.opname in operations)

    loads = [
        (step.argval, following.opname == "LOAD_ATTR" and following.argval in APPEND_METHODS)
        for step, following in itertools.pairwise(instructions)
        if step.opname in ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_DEREF", "LOAD_ATTR")
    ]
    constants = [item for value in code.co_consts for item in (value if type(value) is tuple else [value])]
    usage = NameUsage(
        globals=select_names("LOAD_GLOBAL", "LOAD_NAME"),
        attributes=select_names("LOAD_ATTR", "LOAD_SUPER_ATTR", "IMPORT_FROM")
        | {item for item in constants if type(item) is str},
        read=frozenset(name for name, is_append in loads if not is_append),
        appended=frozenset(name for name, is_append in loads if is_append),
        assigned=frozenset() if code.co_name in CONSTRUCTORS else select_names("STORE_GLOBAL", "STORE_ATTR"),
        imports=select_names("IMPORT_NAME"),
    )
    for constant in constants:
        if isinstance(constant, types.CodeType):
            usage |= get_name_usage(constant)
    return usage


def get_package_name(definition: _Definition) -> str:
    """The top-level package of a function, class or module."""
    return _get_module_globals(definition).get("__name__", "").partition(".")[0]


def is_installed(definition: _Definition) -> bool:
    """Whether a function, class or module comes from the standard library, an installed package or logdens."""
    variables = _get_module_globals(definition)
    filename = variables.get("__file__") or ""
    return variables.get("__name__") in sys.builtin_module_names or filename.startswith(_LIBRARY_DIRECTORIES)


def _get_module_globals(definition: _Definition) -> dict[str, Any]:
    if isinstance(definition, types.FunctionType):
        return definition.__globals__
    module = definition if isinstance(definition, types.ModuleType) else sys.modules.get(definition.__module__)
    return getattr(module, "__dict__", {})
