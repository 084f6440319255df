"""`python -m flows`: the `ortship` command, as MLproject's entry points call it."""

import sys

from flows.cli import main
from flows.cli.entry_point import from_parameters

main(from_parameters(main, sys.argv[1:]), prog_name="ortship")
