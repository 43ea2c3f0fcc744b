"""From a conversation to tokens and a mask, and from a model's output back to a message. Start at `codec.py`."""
