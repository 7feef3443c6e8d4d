"""Whether the engine in this process is getting anywhere."""

batches = 0


def count_batch() -> int:
    """Gives its number."""
    global batches
    batches += 1
    return batches - 1
