"""Running the stages in order, for one dataset or for many."""
