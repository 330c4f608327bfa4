"""Resizing one picture, with no plan, in each library's arithmetic."""
