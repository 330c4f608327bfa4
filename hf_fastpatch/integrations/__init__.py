"""Ways into pipelines that users already run."""
