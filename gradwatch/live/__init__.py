"""Checks runs while they grow, for `on_finding`, `stop_on` and `gradwatch check --follow`."""
