"""Subclasses of transformers' processors, which turn a call into a plan."""
