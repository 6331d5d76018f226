"""Tables that render as text, or as HTML in notebooks."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from html import escape

# A longer table shows its first and last rows only.
MAX_ROWS = 60
_BORDER_STYLE = "border-left: 1px solid #999"


@dataclass(frozen=True)
class Table:
    """Cells of plain text; the first column is aligned left and the others right.

    `groups` labels consecutive columns after the first, as `(name, column_count)`. Borders separate the groups.
    """

    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    title: str = ""
    notes: Sequence[str] = ()
    groups: Sequence[tuple[str, int]] = ()
    max_rows: int | None = MAX_ROWS

    def to_text(self) -> str:
        """Render the table as plain text."""
        rows = [self.header, *self._get_visible_rows()]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        spans = self._get_column_spans()
        for name, span in spans:
            widths[span.start] += max(0, len(name) - len("  ".join(" " * width for width in widths[span])))
        divider = " | " if self.groups else "  "

        def format_row(row: Sequence[str]) -> str:
            cells = [row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]
            return divider.join([cells[0], *("  ".join(cells[span]) for _, span in spans)]).rstrip()

        lines = [format_row(row) for row in rows] if self.rows else []
        if self.groups and lines:
            names = (name.ljust(sum(widths[span]) + 2 * (span.stop - span.start - 1)) for name, span in spans)
            lines.insert(0, divider.join([" " * widths[0], *names]).rstrip())
        return "\n".join(filter(None, [self.title, *lines, *self.notes]))

    def to_html(self) -> str:
        """Render the table as HTML, with all text escaped."""
        bordered = {span.start for _, span in self._get_column_spans()} if self.groups else set()

        def format_row(tag: str, row: Sequence[str]) -> str:
            styles = ("text-align: left" if i == 0 else _BORDER_STYLE if i in bordered else "" for i in range(len(row)))
            cells = (f'<{tag} style="{s}">{escape(cell)}</{tag}>' for s, cell in zip(styles, row, strict=True))
            return f"<tr>{''.join(cells)}</tr>"

        names = "".join(
            f'<th colspan="{count}" style="text-align: left; {_BORDER_STYLE}">{escape(name)}</th>'
            for name, count in self.groups
        )
        head = (f"<tr><th></th>{names}</tr>" if names else "") + format_row("th", self.header)
        body = "".join(format_row("td", row) for row in self._get_visible_rows())
        table = f"<table><thead>{head}</thead><tbody>{body}</tbody></table>" if self.rows else ""
        title = f"<p><strong>{escape(self.title)}</strong></p>" if self.title else ""
        notes = "".join(f"<p>{escape(note)}</p>" for note in self.notes)
        # The classes prevent MathJax from typesetting a label that contains dollar signs.
        return f'<div class="tex2jax_ignore mathjax_ignore">{title}{table}{notes}</div>'

    def _get_column_spans(self) -> list[tuple[str, slice]]:
        spans, start = [], 1
        for name, count in self.groups or [("", len(self.header) - 1)]:
            spans.append((name, slice(start, start + count)))
            start += count
        return [(name, span) for name, span in spans if span.stop > span.start]

    def _get_visible_rows(self) -> list[Sequence[str]]:
        return abbreviate_rows(len(self.rows), lambda span: self.rows[span.start : span.stop], self.max_rows)


def abbreviate_rows(
    row_count: int, get_rows: Callable[[range], Sequence[Sequence[str]]], max_rows: int | None
) -> list[Sequence[str]]:
    """Return all rows, or beyond `max_rows` the first and the last around an ellipsis. Only those are requested."""
    if max_rows is None or row_count <= max_rows:
        return list(get_rows(range(row_count)))
    half = max_rows // 2
    first, last = get_rows(range(half)), get_rows(range(row_count - half, row_count))
    return [*first, [f"({row_count - 2 * half:,} more)", *["..."] * (len(first[0]) - 1)], *last]


class Tabular:
    """A mixin that derives `repr` and HTML from `_build_table`. A dataclass must set `repr=False`."""

    def _build_table(self) -> Table:
        raise NotImplementedError

    def __repr__(self) -> str:
        return self._build_table().to_text()

    def _repr_html_(self) -> str:
        return self._build_table().to_html()


def format_rounded(value: float, resolution: float = 0.0) -> str:
    """Format `value` to the second significant digit of `resolution`, or to four digits if that is 0. NaN is "-"."""
    if math.isnan(value):
        return "-"
    if math.isinf(value) or not 0 < resolution < math.inf:
        return f"{value:.4g}"
    decimals = 1 - math.floor(math.log10(resolution))
    if -3 <= decimals <= 6 and abs(value) < 1e15:
        return f"{value:z.{max(decimals, 0)}f}"
    digits = math.floor(math.log10(abs(value))) + decimals if value else 0
    return f"{value:.{min(max(digits, 0), 16)}e}"


def format_count(count: int, noun: str) -> str:
    """Format `count` with the singular or plural of `noun`: `1 chain`, `4,000 draws`."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
