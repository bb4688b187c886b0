"""Spares the browser the kinds of Plotly trace that no chart uses, such as maps and 3-D plots.

Streamlit's copy of plotly.js sets them all up when it loads, which delays the first chart. If a
later copy is laid out otherwise, it is left as it is, and only that time is lost.
"""

import re

# The script has a function for each of Plotly's files. That of the index calls those of the traces.
_REGISTERED = re.compile(rb'"lib/index\.js"\([^[]{,80}\.register\(\[([\w$(),]+)\]\)')
_FUNCTION = re.compile(rb'[ ,]([\w$]+)=[\w$]+\(\{"lib/heatmap\.js"')


def trimmed(script: bytes) -> bytes:
    """It draws heatmaps, and scatter traces, which are part of Plotly's core."""
    place = script.find(b'"lib/heatmap.js"')
    heatmap = _FUNCTION.search(script, place - 40, place + 40)
    calls = _REGISTERED.search(script)
    if not (heatmap and calls and heatmap[1] + b"()" in calls[1].split(b",")):
        return script
    return script[: calls.start(1)] + heatmap[1] + b"()" + script[calls.end(1) :]
