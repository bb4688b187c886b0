"""`Run`, the one interface through which event files are read."""
