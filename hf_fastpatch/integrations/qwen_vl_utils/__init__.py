"""Fast forms of qwen-vl-utils' functions."""
