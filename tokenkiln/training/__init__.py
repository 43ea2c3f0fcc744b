"""Train students in the stage `train`, and give users' own code the dataset, loss, trainer and exports."""
