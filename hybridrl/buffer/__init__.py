"""Experience buffers."""
