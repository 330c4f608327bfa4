"""What is often found in the place of an image or a video."""


def why_no_media(head: bytes) -> str | None:
    """The cause and the way out, from the start of a file that no decoder has taken."""
    if not head:
        return "it is empty; copy or download it again"
    if head.startswith(b"version https://git-lfs."):
        return "it is a Git LFS pointer, and not the file itself; run `git lfs pull` in its clone"
    return None
