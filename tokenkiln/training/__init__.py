"""Trains students: the stage `train`, and the dataset, loss, trainer and exports that users' own code takes."""
