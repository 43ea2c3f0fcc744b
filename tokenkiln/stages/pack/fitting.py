"""Best-fit decreasing over the whole corpus."""

import numpy as np


def best_fit(lengths: np.ndarray, capacity: int) -> np.ndarray:
    """The row of each example: longest first, each into the fullest row that still has room."""
    order = np.argsort(-lengths, kind="stable")
    rows_with_room: dict[int, list[int]] = {}
    rooms = 0  # bit r is set while some row has exactly r tokens free
    placed, n_rows = [], 0
    for length in lengths[order].tolist():
        if enough := rooms >> length:  # without the bits for rooms that are too small
            lowest_bit = enough & -enough
            room = length + lowest_bit.bit_length() - 1
            row = rows_with_room[room].pop()
            if not rows_with_room[room]:
                rooms ^= 1 << room
        else:
            room, row, n_rows = capacity, n_rows, n_rows + 1
        rows_with_room.setdefault(room - length, []).append(row)
        rooms |= 1 << (room - length)
        placed.append(row)
    rows = np.empty(len(lengths), np.int64)
    rows[order] = placed
    return rows
