"""Tells the user what ran and why: warnings, the logger, `stats` and the summary of `exec`."""
