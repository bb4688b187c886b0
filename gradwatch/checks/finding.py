"""The list that `diagnose` returns. A single `Finding` is defined in `causes.finding`.

Pickles of earlier releases look for both classes in this module, so it keeps its name.
"""

from html import escape

from gradwatch.causes.finding import Finding

_COLOURS = {"error": "#d55e00", "warning": "#b07d00", "info": "#3d8fc4"}


class Findings(list[Finding]):
    """A list of findings that a notebook shows as a table."""

    def _repr_html_(self) -> str:
        if not self:
            return "<p>No findings.</p>"
        head = _row("th", "severity", "kind", "step", "finding")
        body = "".join(
            _row(
                "td",
                f'<strong style="color: {_COLOURS[f.severity]}">{escape(f.severity)}</strong>',
                escape(f.kind),
                f"{f.step:,}",
                f"{escape(f.message)}<br><em>{escape(f.advice)}</em>",
            )
            for f in self
        )
        # The class keeps MathJax from reading the text between two dollar signs as a formula.
        classes = "tex2jax_ignore mathjax_ignore"
        return f'<table class="{classes}"><thead>{head}</thead><tbody>{body}</tbody></table>'


def _row(element: str, *cells: str) -> str:
    start = f'<{element} style="text-align: left; vertical-align: top">'
    return f"<tr>{''.join(f'{start}{cell}</{element}>' for cell in cells)}</tr>"
