"""The portable engine: torch operations only, on any device."""
