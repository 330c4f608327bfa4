"""Wrappers for qwen-vl-utils. Start with `functions.py`."""
