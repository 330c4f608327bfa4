"""What decides that upstream's own code has to run."""
