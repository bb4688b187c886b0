"""`log_to`: a few numbers of each run, and its findings, sent on to a tracker."""
