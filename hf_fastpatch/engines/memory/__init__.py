"""Memory for outputs, which is kept and used again."""
