"""Scorers, statistics, and finding a task's text in training data."""
