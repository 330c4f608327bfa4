"""Image files and Pillow images as pictures."""
