"""Sets Streamlit up on `app/`, without its own server."""

import contextlib
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any


def streamlit_app(
    folders: Sequence[str], tags: Sequence[str], host: str, port: int, names: list[str]
) -> Any:
    """What `streamlit run` would serve, as an ASGI app that opens sessions only under `names`."""
    import streamlit
    from streamlit.web.bootstrap import load_config_options

    _skip_needless_searches()
    script = _installed("_app") / "streamlit_app.py"
    sys.path.insert(0, str(script.parent))
    sys.argv = [str(script), *(f"--logdir={f}" for f in folders), *(f"--tag={t}" for t in tags)]
    app = streamlit.App(script)
    # These outrank the environment and the user's own config files.
    load_config_options(
        {
            "server.address": host,
            "server.port": port,
            "server.allowedHosts": names,
            "server.headless": True,
            "server.baseUrlPath": "",
            "browser.gatherUsageStats": False,
            "logger.level": "warning",
        }
    )
    return app


def sample_runs() -> str:
    return str(_installed("_sample_runs"))


def _skip_needless_searches() -> None:
    """They take a fifth of the start. If Streamlit renames them, only that time is lost."""
    with contextlib.suppress(ImportError):
        from streamlit import delta_generator
        from streamlit.components.v2 import manifest_scanner

        # Through every installed package, for components, of which the pages use none.
        vars(manifest_scanner)["scan_component_manifests"] = list
        # Through every module, to tell whether this is an interactive prompt.
        vars(delta_generator)["_use_warning_has_been_displayed"] = True


def _installed(name: str) -> Path:
    """A folder that lies inside the package in a wheel, and beside it in a checkout."""
    package = Path(__file__).resolve().parents[1]
    inside = package / name
    return inside if inside.is_dir() else package.parent / name.removeprefix("_")
