"""Rows as Markdown, LaTeX and CSV, with all text escaped."""

import csv
import io
import re
from collections.abc import Callable, Mapping, Sequence

Rows = Sequence[Mapping[str, str | int | float | None]]

LATEX_ESCAPES = {
    **{character: f"\\{character}" for character in "&%$#_{}"},
    **{"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", '"': r"\texttt{\char34}"},
    **{"|": r"\textbar{}", "<": r"\textless{}", ">": r"\textgreater{}", "[": "{[}", "*": "{*}", "±": r"$\pm$"},
}


class Bold(str):
    """A cell's text that is set in bold."""


def _format_cells(rows: Rows, escape: Callable[[str], str], bold_format: str) -> list[list[str]]:
    def format_value(value: str | int | float | None) -> str:
        text = f"{value:.1f}" if isinstance(value, float) else "" if value is None else re.sub(r"\s", " ", str(value))
        return bold_format % escape(text) if isinstance(value, Bold) else escape(text)

    return [list(map(format_value, values)) for values in (rows[0], *(row.values() for row in rows))]


def to_markdown(rows: Rows) -> str:
    head, *body = _format_cells(rows, lambda text: re.sub(r"[\\`*_\[\]<>|~$&]", r"\\\g<0>", text), "**%s**")
    return "".join(f"| {' | '.join(row)} |\n" for row in (head, ["---"] * len(head), *body))


def to_latex(rows: Rows, booktabs: bool = False, footer_size: int = 0) -> str:
    """With `booktabs`, the table needs that package. A rule precedes the last `footer_size` rows."""
    cells = _format_cells(rows, lambda text: text.translate(str.maketrans(LATEX_ESCAPES)), r"\textbf{%s}")
    head, *body = (" & ".join(row) + r" \\" for row in cells)
    top, middle, bottom = (r"\toprule", r"\midrule", r"\bottomrule") if booktabs else [r"\hline"] * 3
    if footer_size:
        body.insert(-footer_size, middle)
    columns = "l" + ("r" if booktabs else "l") * (len(rows[0]) - 1)
    return "\n".join([rf"\begin{{tabular}}{{{columns}}}", top, head, middle, *body, bottom, r"\end{tabular}", ""])


def to_csv(rows: Rows) -> str:
    """Text that a spreadsheet would run as a formula gets a leading apostrophe."""
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow(rows[0])
    for row in rows:
        writer.writerow(f"'{x}" if isinstance(x, str) and re.match(r"\s*[=+\-@]", x) else x for x in row.values())
    return text.getvalue()
