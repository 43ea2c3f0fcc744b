"""Renders a conversation with any chat template, and finds the assistant's part of the result."""
