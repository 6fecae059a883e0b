"""A tool for questions that no model can answer from what it knows."""

import zlib


def stock(item: str) -> int:
    """Counts an item in the warehouse.

    Args:
        item: What to count, such as "red mugs".
    """
    return 10 + zlib.crc32(item.strip().lower().encode()) % 990
