"""The engines, each of which writes a plan into one output tensor."""
