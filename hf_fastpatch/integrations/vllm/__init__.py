"""What we add to vLLM. None of it imports vLLM: each part is handed what it builds on."""
