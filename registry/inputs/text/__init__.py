"""Data files as people have them. `formats` reads any of them as a `Table`, whose columns each task then chooses."""
