"""Wrappers for other libraries: Pillow, qwen-vl-utils and vLLM."""
