"""From a call's settings and frames to a job for the engines."""
