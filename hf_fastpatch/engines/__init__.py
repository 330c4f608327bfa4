"""The engines, each of which computes a plan's output into one tensor."""
