"""The folders under data/, through which stages meet. docs/artifacts.md describes each file."""
