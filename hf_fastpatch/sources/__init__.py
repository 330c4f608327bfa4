"""Turns arrays, images and video files into frames, whose pixels are read without a copy."""
