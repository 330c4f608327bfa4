"""Whatever a user passes, as frames."""
