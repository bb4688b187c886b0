"""The host: fetches a backend's rows, numbers the steps, writes them, and raises the alarm.

It imports no framework. Read `backend` first, and then `session` and `recorder`. `callback` and
`watcher` are the two ways in. `writing/` serves the recorder, `reacting/` the session, and
`measuring/` the backends.
"""
