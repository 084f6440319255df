"""The commands that need no torch. Each module imports what it needs only when its command runs."""
