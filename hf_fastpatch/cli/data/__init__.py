"""Datasets as users keep them, read as conversations."""
