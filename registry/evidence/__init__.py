"""What is measured, how, and what passes."""
