"""A second opinion on every mask. It reads finished tokens, and shares no logic with the code that finds turns."""
