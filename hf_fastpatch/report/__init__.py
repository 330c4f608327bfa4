"""The one place that notes what ran and why: warnings, the logger and `stats`."""
