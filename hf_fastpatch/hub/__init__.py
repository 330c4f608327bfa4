"""Publishing a processor."""
