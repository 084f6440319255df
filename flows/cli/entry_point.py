"""`mlflow run` can only pass `--name value` pairs. Turn them into what a person would type."""

from collections.abc import Sequence

import click

_YES, _NO = {"true", "yes", "1"}, {"false", "no", "0", ""}


def from_parameters(group: click.Group, words: Sequence[str]) -> list[str]:
    """Drop empty options, read `--flag true` as `--flag`, and accept `--max_length` for `--max-length`."""
    command = group.commands.get(words[0]) if words else None
    options = {}
    for option in command.params if command else ():
        if isinstance(option, click.Option):
            options.update(dict.fromkeys(option.opts, option))
    pending, result = list(words), list[str]()
    while pending:
        word = pending.pop(0)
        name = word.replace("_", "-")
        if name not in options or not pending:
            result.append(name if name in options else word)
        elif not options[name].is_flag:
            value = pending.pop(0)
            if value:
                result += [name, value]
        elif pending[0].lower() in _YES | _NO:
            if pending.pop(0).lower() in _YES:
                result.append(name)
        else:
            result.append(name)
    return result
