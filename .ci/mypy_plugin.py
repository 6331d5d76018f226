"""A mypy plugin that infers each argument of a NumPy call once.

mypy infers an argument again for every overload that it tries. NumPy 2.6 has dozens for each function, so the cost of
nested calls grows exponentially with their depth: checking the source takes ten minutes without this plugin.
"""

from collections.abc import Callable
from typing import Any

from mypy.nodes import CallExpr, ComparisonExpr, IndexExpr, OpExpr, TempNode, UnaryExpr
from mypy.plugin import FunctionSigContext, MethodSigContext, Plugin
from mypy.types import FunctionLike

_COMPOUND = (CallExpr, ComparisonExpr, IndexExpr, OpExpr, UnaryExpr)


def freeze_argument_types(context: FunctionSigContext | MethodSigContext) -> FunctionLike:
    """Replace each compound argument by a node that holds its type. An argument with an error stays, to be reported."""
    call = context.context
    checker: Any = context.api
    if isinstance(call, CallExpr):
        for index, argument in enumerate(call.args):
            if isinstance(argument, _COMPOUND):
                with checker.msg.filter_errors() as errors:
                    inferred = checker.get_expression_type(argument)
                if not errors.has_new_errors() and not checker.current_node_deferred:
                    call.args[index] = TempNode(inferred, context=argument)
    return context.default_signature


class NumPyArgumentPlugin(Plugin):
    def get_function_signature_hook(self, fullname: str) -> Callable[[FunctionSigContext], FunctionLike] | None:
        return freeze_argument_types if fullname.startswith("numpy.") else None

    def get_method_signature_hook(self, fullname: str) -> Callable[[MethodSigContext], FunctionLike] | None:
        return freeze_argument_types if fullname.startswith("numpy.") else None


def plugin(version: str) -> type[Plugin]:
    """The entry point that mypy looks up."""
    return NumPyArgumentPlugin
