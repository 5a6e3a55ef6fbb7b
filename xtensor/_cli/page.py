"""The HTML report: one page with no script, which loads nothing."""

from __future__ import annotations

from collections.abc import Iterable
from html import escape

from xtensor._cli.entries import Diff, DiffEntry, Status

_STYLE = """
:root { color-scheme: light dark; --line: #8884; --same: #2da44e26; --near: #0969da30; --apart: #cf222e }
body { font: 15px/1.45 system-ui, sans-serif; max-width: 68rem; margin: 2rem auto; padding: 0 1rem }
h1 { margin-bottom: .25rem; font-size: 1.5rem; overflow-wrap: anywhere }
h3 { margin: 1.25rem 0 .25rem; font-size: 1rem }
dl { display: grid; grid-template-columns: max-content 1fr; gap: .2rem .8rem } dt { font-weight: 700 } dd { margin: 0 }
[role=note] { margin: 1rem 0; padding: .1rem .8rem; border-left: 4px solid #bf8700; background: #bf87001a }
[role=note] p { margin: .4rem 0 }
table { border-collapse: collapse; font-size: 13px }
th, td { border: 1px solid var(--line); padding: .15rem .5rem; text-align: center }
thead th { position: sticky; top: 0; background: Canvas; min-width: 4.2rem }
tbody th { text-align: left; font: 13px ui-monospace, monospace; overflow-wrap: anywhere; min-width: 9rem }
.IDENTICAL { background: var(--same) } .WITHIN_BOUNDS { background: var(--near) }
.DIFFERS, .DIFFERS a { background: var(--apart); color: #fff; font-weight: 600 }
.key { padding: .1rem .5rem; border-radius: 3px; white-space: nowrap }
pre { margin: 0; padding: .6rem; border: 1px solid var(--line); font-size: 12.5px; overflow-x: auto }
section:target pre { outline: 2px solid var(--apart) }
input { position: absolute; opacity: 0 }
label { display: inline-block; margin: 0 .3rem .8rem 0; padding: .2rem .7rem; border: 1px solid var(--line);
  border-radius: 1rem }
input:checked + label { background: CanvasText; color: Canvas } input:focus-visible + label { outline: 2px solid }
"""
_MARKS = {Status.IDENTICAL: "=", Status.WITHIN_BOUNDS: "\u2248"}
_KEY = (
    '<span class="key IDENTICAL">= the same bits</span> '
    '<span class="key WITHIN_BOUNDS">\u2248 other bits, each op within its bound</span> '
    '<span class="key DIFFERS">the kind of difference</span> An empty cell was not run.'
)


def _classes(entries: Iterable[DiffEntry]) -> str:
    """Returns the CSS classes by which the filters show or hide an element."""
    kinds = sorted({kind for entry in entries for kind in entry.kinds})
    return " ".join(["entry", "differing", *kinds]) if kinds else "entry"


def _filters(diff: Diff) -> tuple[str, str]:
    """Returns the radio buttons, and the CSS rules by which each button hides the entries of other kinds."""
    counts = {"differing": len(diff.differences), **diff.by_kind, "entry": len(diff.entries)}
    buttons = []
    for name, count in counts.items():
        checked = " checked" if name == "differing" else ""
        label = "all" if name == "entry" else name
        buttons.append(f'<input type="radio" name="kind" id="{name}"{checked}>')
        buttons.append(f'<label for="{name}">{label} <strong>{count}</strong></label>')
    rules = [f"#{name}:checked ~ main .entry:not(.{name}) {{ display: none }}\n" for name in counts]
    return "".join(buttons), "".join(rules)


def _cell(entry: DiffEntry | None, anchors: dict[DiffEntry, int]) -> str:
    if entry is None:
        return "<td></td>"
    mark = _MARKS.get(entry.status) or f'<a href="#d{anchors[entry]}">{escape(entry.kind)}</a>'
    return f'<td class="{entry.status.name}" title="{escape(entry.detail or entry.status.value)}">{mark}</td>'


def _grid(diff: Diff, anchors: dict[DiffEntry, int]) -> str:
    # The rows with differences come first, in the order of their kinds, which starts with NaN.
    rows: dict[str, dict[str, DiffEntry]] = {entry.row: {} for entry in diff.differences}
    for entry in diff.entries:
        rows.setdefault(entry.row, {})[entry.column] = entry
    # The fullest row has the dtypes in their order.
    fullest_row = max(rows.values(), key=len)
    columns = dict.fromkeys([*fullest_row, *(entry.column for entry in diff.entries)])
    titles = ["op" if diff.is_grid else "function", *columns]
    header = "".join(f'<th scope="col">{escape(title)}</th>' for title in titles)
    lines = [f"<table><thead><tr>{header}</tr></thead><tbody>"]
    for name, row in rows.items():
        cells = "".join(_cell(row.get(column), anchors) for column in columns)
        lines.append(f'<tr class="{_classes(row.values())}"><th scope="row">{escape(name)}</th>{cells}</tr>')
    return "\n".join([*lines, "</tbody></table>"])


def _notes(diff: Diff) -> str:
    """A note for each side that has caveats."""
    notes = ["".join(f"<p>{escape(line)}</p>" for line in side.caveats) for side in diff.sides]
    return "".join(f'<div role="note">{note}</div>' for note in notes if note)


def _section(entry: DiffEntry, anchor: int) -> str:
    heading = escape(f"{entry.row}, {entry.column}: {entry.kind}")
    body = f"<h3>{heading}</h3><pre>{escape(entry.detail)}</pre>"
    return f'<section id="d{anchor}" class="{_classes([entry])}">{body}</section>'


def page(diff: Diff) -> str:
    anchors = {entry: n for n, entry in enumerate(diff.differences)}
    title = escape(f"{diff.sides[0].label} and {diff.sides[1].label} {'differ' if anchors else 'agree'}")
    sides = "".join(f"<dt>{name}</dt><dd>{escape(str(side))}</dd>" for name, side in zip("AB", diff.sides))
    buttons, rules = _filters(diff) if anchors else ("", "")
    details = [_section(entry, anchor) for entry, anchor in anchors.items()]
    return "\n".join(
        [
            '<!DOCTYPE html><html lang="en"><head><meta charset="utf-8">',
            '<meta name="viewport" content="width=device-width, initial-scale=1">',
            f"<title>xtensor diff: {title}</title><style>{_STYLE}{rules}</style></head><body>",
            f"<h1>{title}</h1><p>{diff.tally}</p><dl>{sides}</dl>{_notes(diff)}<p>{_KEY}</p>",
            f"{buttons}<main>",
            _grid(diff, anchors),
            "<h2>Differences</h2>" if anchors else "",
            *details,
            "</main></body></html>\n",
        ]
    )
