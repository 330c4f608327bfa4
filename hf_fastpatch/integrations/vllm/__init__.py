"""Wrappers for vLLM. None of them imports vLLM: each is given the objects that it wraps."""
