"""What a recorder needs for writing: the folder, the place in the run, and the blocks."""
