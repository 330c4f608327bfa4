"""Tokenizing a prompt in which each image has been replaced by thousands of placeholders."""
