"""The columns that a function names in `expand`, read from its bytecode.

Binding needs them before the function can be traced: such a column is kept although no argument names it, and its
integers become labels. A name that is not found here, as in a helper function, still works for a column of labels.
"""

import dis
import inspect
import itertools
from collections.abc import Callable, Iterable, Iterator
from types import CodeType, FunctionType

_SEQUENCE_OPERATIONS = ("BUILD_LIST", "BUILD_TUPLE", "LIST_EXTEND", "LIST_APPEND")


def find_axis_names(function: Callable[..., object]) -> frozenset[str]:
    """The strings that `function` passes to `.expand`, as literals or in closure variables and globals."""
    definition = inspect.unwrap(getattr(function, "func", function))
    if not isinstance(definition, FunctionType):
        return frozenset()
    names: set[str] = set()
    pending = [definition.__code__]
    while pending:
        code = pending.pop()
        pending += [constant for constant in code.co_consts if isinstance(constant, CodeType)]
        instructions = list(dis.get_instructions(code)) if "expand" in code.co_names else []
        for index, instruction in enumerate(instructions):
            if (instruction.opname, instruction.argval) == ("LOAD_ATTR", "expand"):
                names.update(
                    _list_strings(_read_arguments(definition, itertools.islice(instructions, index + 1, None)))
                )
    return frozenset(names - {"batch_shape"})


def _read_arguments(function: FunctionType, instructions: Iterable[dis.Instruction]) -> list[object]:
    """The arguments of the call that `instructions` go on to make, with None for each value that is computed."""
    stack: list[object] = []
    for instruction in instructions:
        operation, size = instruction.opname, len(stack) + dis.stack_effect(instruction.opcode, instruction.arg)
        if operation in ("EXTENDED_ARG", "KW_NAMES", "NOP"):
            continue
        if size <= 0 or "JUMP" in operation:
            return stack if operation.startswith("CALL") else []
        value: object = None
        if operation in _SEQUENCE_OPERATIONS:
            value = stack[size - 1 :]
        elif operation == "LOAD_CONST":
            value = instruction.argval
        elif operation in ("LOAD_DEREF", "LOAD_GLOBAL"):
            value = _read_variable(function, instruction.argval)
        stack = [*[*stack, None][: size - 1], value]
    return []


def _read_variable(function: FunctionType, name: str) -> object:
    """The value of a closure variable or a global of `function`; None if it has none yet."""
    cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
    try:
        return cells[name].cell_contents if name in cells else function.__globals__.get(name)
    except ValueError:
        return None


def _list_strings(value: object) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _list_strings(item)
