"""Telling a reply's reasoning, text and tool calls apart, in the format of its model."""
