"""The ways in for callers that are not transformers' processors."""
