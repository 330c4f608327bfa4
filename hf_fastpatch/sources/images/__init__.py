"""Reads image files and Pillow images."""
