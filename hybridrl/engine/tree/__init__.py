"""The layers that mix tokens, computed over a prefix tree: attention, convolutions and recurrences."""
