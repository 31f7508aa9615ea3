"""Aligned tables for the terminal."""

from collections.abc import Container, Sequence


def format_rows(rows: Sequence[Sequence[str]], right_aligned: Container[int] = (), separator: str = "  ") -> list[str]:
    """Pad the cells of each column to one width.

    Args:
        rows: The cells of each row, including any header. All rows have the same length.
        right_aligned: The indices of the columns to align to the right.
        separator: The text between two columns.

    Returns:
        A line for each row, without trailing spaces.
    """
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    justifiers = [str.rjust if index in right_aligned else str.ljust for index in range(len(widths))]
    return [
        separator.join(
            justify(cell, width) for justify, cell, width in zip(justifiers, row, widths, strict=True)
        ).rstrip()
        for row in rows
    ]
