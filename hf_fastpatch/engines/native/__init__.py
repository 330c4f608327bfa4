"""The native engine: the C++ core, on the CPU."""
