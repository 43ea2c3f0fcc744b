"""Best-fit decreasing over the whole corpus."""

from array import array

import numpy as np


def best_fit(lengths: np.ndarray, capacity: int) -> np.ndarray:
    """The row of each example: longest first, each into the fullest row that still has room."""
    rows_with_room: dict[int, array[int]] = {}
    rooms = 0  # bit r is set while some row has exactly r tokens free
    filled, taken, n_rows = array("I"), array("i"), 0  # a row, and how many examples in turn it takes
    sizes, counts = np.unique(lengths, return_counts=True)
    for length, left in zip(sizes[::-1].tolist(), counts[::-1].tolist(), strict=True):
        while left:
            if enough := rooms >> length:  # without the bits for rooms that are too small
                lowest_bit = enough & -enough
                room = length + lowest_bit.bit_length() - 1
                row = rows_with_room[room].pop()
                if not rows_with_room[room]:
                    rooms ^= 1 << room
            else:
                room, row, n_rows = capacity, n_rows, n_rows + 1
            count = min(left, room // length)  # it stays the fullest such row for as long as another one fits
            room, left = room - count * length, left - count
            rows_with_room.setdefault(room, array("I")).append(row)
            rooms |= 1 << room
            filled.append(row)
            taken.append(count)
    rows = np.empty(len(lengths), np.uint32)
    rows[np.argsort(-lengths, kind="stable")] = np.repeat(filled, taken)
    return rows
