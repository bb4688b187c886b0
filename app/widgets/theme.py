"""The logo, and the styles that `.streamlit/config.toml` has no setting for."""

import streamlit as st

from gradwatch.charts import markup

_ICON = """<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 32 32">
<rect width="32" height="32" rx="7" fill="#2f6fd0"/><path d="M5 21h6l4-13 4 17 3-7h5" fill="none"
stroke="white" stroke-width="2.6" stroke-linejoin="round" stroke-linecap="round"/></svg>"""
_STYLE = """
[data-testid="stMainBlockContainer"] { padding: 1.4rem 2rem 3rem; max-width: 110rem; }
[data-testid="stHeader"] { background: none; pointer-events: none; }
[data-testid="stHeader"] * { pointer-events: none; }
[data-testid="stHeader"] button { pointer-events: auto; }
[data-testid="stSidebarHeader"] { margin-bottom: .3rem; }
[data-testid="stSidebarLogo"] { display: block; }
[data-testid="stSidebarHeader"] > div:first-child { display: flex; align-items: center; }
[data-testid="stSidebarHeader"] > div:first-child::after { content: "gradwatch";
  margin-left: .55rem; font-size: 1.25rem; font-weight: 700; }
[data-testid="stSidebarUserContent"] { padding-bottom: 1rem; }
[class*="st-key-finding-"] [data-testid="stPageLink-NavLink"] {
  border: 1px solid rgba(139, 145, 156, .4); margin: 0; }
[class*="st-key-finding-"] [data-testid="stPageLink"] { margin: .5rem 0; }
.st-key-extremes .gw-tiles { grid-template-columns: repeat(auto-fit, minmax(11rem, 1fr)); }
/* A live run redraws every few seconds, which must not make the page blink. */
[data-stale="true"] { opacity: 1 !important; }
/* Streamlit's own export lets a name that starts with = run as a formula. Ours is below it. */
[data-testid="stDataFrame"] button[aria-label^="Download as CSV"] { display: none; }
"""


def apply() -> None:
    st.set_page_config(page_icon=_ICON, layout="wide", initial_sidebar_state=260)
    st.logo(_ICON)
    st.html(f"<style>{markup.STYLE}{_STYLE}</style>")
