"""The subclasses of upstream's processors, which turn a call into a plan."""
