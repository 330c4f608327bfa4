"""Describes the work of a call: its input pictures, its output layout and its resize weights."""
