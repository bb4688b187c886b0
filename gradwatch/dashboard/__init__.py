"""What runs behind the pages in `app/`. Read `server` first.

`server` listens, `front` answers the browser while Python still loads, `plotly_js` lightens its
largest script, and `pages` sets Streamlit up.

`library` lists and opens the runs that it may read, `prefetch` fills the caches while the browser
is busy, and `summaries` keeps a row for each run. `child` runs all that in a process of its own,
which `notebook` shows in a cell.
"""

import threading

# The server's thread and each visitor's load the same packages. Two that did so at once, from
# different ends, would wait on each other, and Python would hand one of them half a module.
IMPORTING = threading.Lock()
# The folders that a notebook has asked this server to show since it started.
ADDED_FOLDERS: set[str] = set()
