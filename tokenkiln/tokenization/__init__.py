"""Hugging Face, tiktoken and character tokenizers behind one interface that needs no torch."""
