"""Writes api.md from the docstrings."""

import functools
import inspect
import re
import textwrap
from pathlib import Path

import logdens as ld
from logdens.distributions import __all__ as FAMILIES

INTRODUCTION = "# API reference\n\nBuilt from the docstrings by `python docs/build_api.py`."
# Members that serve JAX or logdens's own algorithms.
INTERNAL = {"explain_nonfinite", "model", "target", "tree_flatten", "tree_unflatten"}
# A Google-style section: a title line, and the indented lines below it.
SECTION = re.compile(r"^([A-Z][a-z]+):\n((?:\n*    .*(?:\n|\Z))+)", re.MULTILINE)
# The sections whose entries have the form `name: description`.
LIST_TITLES = {"Args", "Attributes", "Raises", "Warns"}


def format_signature(function):
    """The arguments and their defaults, without annotations or `self`."""
    parameters = inspect.signature(function).parameters.values()
    return str(inspect.Signature([p.replace(annotation=p.empty) for p in parameters if p.name != "self"]))


def format_section(match):
    """A docstring section as Markdown: a list of entries, a code block or a paragraph."""
    title, body = match[1], textwrap.dedent(match[2]).strip()
    if title in LIST_TITLES:
        entries = (" ".join(entry.split()).partition(": ") for entry in re.split(r"\n+(?=\S)", body))
        items = (f"- `{name}`: {text}" if separator else f"- {name}" for name, separator, text in entries)
        return f"**{title}**\n\n" + "\n".join(items) + "\n"
    if title.startswith("Example"):
        return f"**{title}**\n\n```py\n{body}\n```\n"
    return f"**{title}**\n\n{body}\n"


def format_docstring(item):
    return SECTION.sub(format_section, inspect.cleandoc(item.__doc__ or "")).strip()


def format_members(cls):
    """Yield a list of the documented public properties, and a subsection for each such method."""
    members = {
        name: member
        for name, member in vars(cls).items()
        if name not in INTERNAL and (name == "__call__" or not name.startswith("_")) and member.__doc__
    }
    properties = [
        f"- `.{name}`: {textwrap.indent(format_docstring(member), '  ').lstrip()}"
        for name, member in members.items()
        if isinstance(member, property | functools.cached_property)
    ]
    if properties:
        yield "**Properties**\n\n" + "\n".join(properties)
    for name, member in members.items():
        if inspect.isfunction(member):
            yield f"#### `{cls.__name__}.{name}{format_signature(member)}`\n\n{format_docstring(member)}"


def format_entry(name, item, is_called):
    heading = f"### `{name}{format_signature(item.__init__ if inspect.isclass(item) else item) if is_called else ''}`"
    members = () if is_called else format_members(item)
    return "\n\n".join(filter(None, [heading, format_docstring(item), *members]))


def find_returned_classes(items):
    """The classes of ours that these functions, or those classes' methods, return."""
    found = []
    for item in items:
        functions = [item] if inspect.isfunction(item) else [f for n, f in vars(item).items() if n[0] != "_"]
        for function in filter(inspect.isfunction, functions):
            result = inspect.unwrap(function).__annotations__.get("return")
            result = inspect.unwrap(function).__globals__.get(result) if isinstance(result, str) else result
            if inspect.isclass(result) and result.__module__.startswith("logdens.") and result not in [*items, *found]:
                found.append(result)
    return [*found, *find_returned_classes([*items, *found])] if found else []


def build_reference():
    public = {f"ld.{name}": getattr(ld, name) for name in ld.__all__ if name not in (*FAMILIES, "targets")}
    public |= {f"ld.targets.{name}": getattr(ld.targets, name) for name in ld.targets.__all__}
    classes = {name: item for name, item in public.items() if inspect.isclass(item)}
    errors = {name: item for name, item in classes.items() if issubclass(item, Exception)}
    families = {f"ld.{name}": getattr(ld, name) for name in FAMILIES}
    unnamed = {cls.__name__: cls for cls in find_returned_classes([*public.values(), *families.values()])}
    sections = {
        "Functions": [format_entry(name, item, True) for name, item in public.items() if name not in classes],
        "Kernels and results": [format_entry(n, c, False) for n, c in (classes | unnamed).items() if n not in errors],
        "Distributions and domains": [format_entry(name, item, True) for name, item in families.items()],
        "Errors": [format_entry(name, item, False) for name, item in errors.items()],
    }
    return (
        "\n\n".join([INTRODUCTION, *(part for title, parts in sections.items() for part in (f"## {title}", *parts))])
        + "\n"
    )


if __name__ == "__main__":
    Path(__file__).with_name("api.md").write_text(build_reference(), encoding="utf-8")
