"""Really trained runs, faulty and healthy, that score the checks: `python -m suite`."""
