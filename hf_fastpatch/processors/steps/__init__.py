"""The second tier: upstream's own code, over fast versions of its shared steps."""
