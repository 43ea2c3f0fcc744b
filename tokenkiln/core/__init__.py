"""What every feature builds on: settings, plans, artifacts, DVC, the Hub, errors and the terminal."""
