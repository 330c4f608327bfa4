"""Reads video files, opened decoders and animations, one frame at a time."""
