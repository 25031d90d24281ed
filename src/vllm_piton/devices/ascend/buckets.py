"""ACL graph capture sizes: the token counts that get a graph. A step is padded to the next one."""

# Beyond this size a step is bound by the NPU and not by the host, so a graph gains little.
_MAX_CAPTURE_SIZE = 512


def default_capture_sizes(max_num_tokens: int) -> list[int]:
    """Return increasing capture sizes that end at `max_num_tokens`, or at 512 if that is less.

    From 16 on there are four sizes for each doubling, so a step grows by at most a quarter.
    """
    largest = min(max_num_tokens, _MAX_CAPTURE_SIZE)
    quarters = (power * count // 4 for power in (16, 32, 64, 128, 256) for count in range(4, 8))
    return [*(size for size in (1, 2, 4, 8, 12, *quarters) if size < largest), largest]
