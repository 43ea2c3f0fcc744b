"""Pin, load and run models: in this process, behind vLLM, hosted, or on Ray. Start at `engine.py`."""
