"""The core that teachers and evaluation share. It needs only torch, transformers and numpy."""
