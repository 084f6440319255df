"""Deciding on a version, moving stages and aliases, and their history."""
