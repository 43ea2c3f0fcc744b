"""The tasks of lm-eval, the evaluation harness. It builds their requests and computes their metrics.

`catalogue` says what a name stands for, and `tasks` loads it. `items` stores its requests, `prompts` and `jobs` turn
them into work for an engine, and `results` hands the responses back. `model` does all that at once, as a back end.
"""
