"""Run the tasks of lm-eval, the evaluation harness, on our engines. lm-eval builds the requests and the metrics.

`planning.py` finds what a name stands for, and `tasks.py` loads it and stores its requests. `requests.py` turns those
into work for an engine, and `results.py` hands the responses back. `backend.py` serves lm-eval outside a workspace.
"""
