"""Answers the browser from the first moment, so that it loads its scripts while Python loads ours.

It hands out Streamlit's static files, and passes all else on to Streamlit once that is there.
"""

import asyncio
import importlib.util
import json
import re
import zlib
from collections.abc import Awaitable, Callable, Sequence
from concurrent.futures import Future
from http import HTTPStatus
from pathlib import Path
from string import Template
from typing import Any

from gradwatch.dashboard.plotly_js import trimmed

Message = Any
Receive = Callable[[], Awaitable[Message]]
Send = Callable[[Message], Awaitable[None]]
App = Callable[[Message, Receive, Send], Awaitable[None]]

_HEALTH = "/_stcore/health"
_PAGE = re.compile("/[a-z-]*")
_TYPES = {".js": "text/javascript", ".css": "text/css", ".woff2": "font/woff2"}
# A static file's name holds a hash of its contents.
_FOR_EVER = "immutable, max-age=31536000"
# Streamlit would fetch the script of each element only when a page first shows one.
_FIRST_PAGE = (
    *("PlotlyChart", "Html", "PageLink", "Selectbox", "Checkbox", "TextInput", "BidiComponent"),
    *("Spinner", "DownloadButton"),
)
_OTHER_PAGES = ("DataFrame", "Progress", "Multiselect", "NumberInput", "Button")
# Without a GPU, the pulse of the grey placeholders would take half a core from the start.
_HEAD = Template("""
<style>[data-testid$$=Skeleton], [data-testid$$=Skeleton] * { animation: none !important; }</style>
<script>{
const [first, others] = $scripts;
const once = (selector, act) => {
  const waiting = setInterval(() => {
    if (document.querySelector(selector)) { clearInterval(waiting); act(); }
  }, 20);
};
const run = scripts => scripts.forEach(script => import(script));
for (const href of first)
  document.head.append(Object.assign(document.createElement("link"), {rel: "modulepreload", href}));
// They run only once the page has been asked for, so that the server draws it meanwhile.
once("[data-test-connection-state=CONNECTED]", () => run(first));
once("[data-test-script-state=notRunning] .gw-title", () => setTimeout(run, 1500, others));
}</script>
</head>""")


class Front:
    """An ASGI app. Requests that only Streamlit can answer wait for `streamlit` to be set."""

    def __init__(self) -> None:
        self.streamlit: Future[App] = Future()
        # Or a browser that gives up waiting would cancel it.
        self.streamlit.set_running_or_notify_cancel()
        folder = _static_folder()
        self._files = {
            f"/{file.relative_to(folder).as_posix()}": file
            for file in folder.glob("static/*/*")
            if file.suffix in _TYPES
        }
        scripts = [self._scripts(_FIRST_PAGE), self._scripts(_OTHER_PAGES)]
        page = (folder / "index.html").read_text(encoding="utf-8")
        self._page = page.replace("</head>", _HEAD.substitute(scripts=json.dumps(scripts))).encode()

    async def __call__(self, scope: Message, receive: Receive, send: Send) -> None:
        path = scope["path"] if scope.get("method") == "GET" else ""
        file = self._files.get(path)
        if file and file.match("PlotlyChart.*.js"):
            await _reply_if_changed(scope, send, trimmed(file.read_bytes()))
        elif file:
            await _reply(send, file.read_bytes(), _TYPES[file.suffix], _FOR_EVER)
        elif _PAGE.fullmatch(path):
            await _reply(send, self._page, "text/html; charset=utf-8", "no-cache")
        elif path == _HEALTH and not self.streamlit.done():
            await _reply(send, b"ok", "text/plain", "no-cache")
        else:
            app = await asyncio.wrap_future(self.streamlit)
            await app(scope, receive, send)

    def _scripts(self, elements: Sequence[str]) -> list[str]:
        found = (path for path, file in self._files.items() if file.name.split(".")[0] in elements)
        return [f".{path}" for path in found if path.endswith(".js")]


async def _reply_if_changed(scope: Message, send: Send, script: bytes) -> None:
    """The browser must ask each time, or another Streamlit app on this port would get our copy."""
    etag = f'"gradwatch-{zlib.crc32(script)}"'
    if (b"if-none-match", etag.encode()) in scope["headers"]:
        await _send(send, HTTPStatus.NOT_MODIFIED, {"etag": etag}, b"")
    else:
        await _reply(send, script, _TYPES[".js"], "no-cache", etag=etag)


async def _reply(send: Send, body: bytes, kind: str, caching: str, **more: str) -> None:
    fields = {"content-type": kind, "content-length": str(len(body)), "cache-control": caching}
    await _send(send, HTTPStatus.OK, fields | more, body)


async def _send(send: Send, status: int, fields: dict[str, str], body: bytes) -> None:
    headers = [(name.encode(), value.encode()) for name, value in fields.items()]
    await send({"type": "http.response.start", "status": int(status), "headers": headers})
    await send({"type": "http.response.body", "body": body})


def _static_folder() -> Path:
    """Found without importing Streamlit."""
    spec = importlib.util.find_spec("streamlit")
    if not (spec and spec.origin):
        raise ModuleNotFoundError("The dashboard needs Streamlit: run `pip install streamlit`.")
    return Path(spec.origin).with_name("static")
