"""Video files, decoders and animations as frames."""
