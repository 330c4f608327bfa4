"""The text side of a full processor's call, at the cost of the prompt as the user wrote it."""
