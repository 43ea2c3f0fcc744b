"""The worker: one process that does the work of a run's stages, so that imports and loaded models outlast a stage.

    dvc repro ─┬─ python -m stages.logits smol-chats ──────┐ a socket in a folder
               └─ python -m stages.logits smol-documents ──┤ that only this user can open
                                                           ▼
                                                        worker, with `smol` loaded

The first stage starts the worker. Each stage hands over its arguments and its standard streams, and waits for an exit
status. `client.py` is the stage's side, and `server.py` the worker's.
"""
