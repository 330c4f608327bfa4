"""What a source offers, the layout and geometry of a call, and the resampling weights."""
