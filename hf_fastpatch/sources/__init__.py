"""Any input as frames whose pixels can be read where they lie."""
