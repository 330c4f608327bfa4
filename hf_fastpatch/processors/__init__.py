"""Our wrappers of transformers' processors. Start with `dispatch.py`."""
