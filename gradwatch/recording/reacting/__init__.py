"""`on_finding`, `stop_on` and `log_to`. Read `reactions` first."""
