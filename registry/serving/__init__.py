"""A loaded model, a watched one, and the task helpers over them."""
