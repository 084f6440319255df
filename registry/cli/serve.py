"""`ortship serve`."""

import re
from pathlib import Path
from typing import Any

import click

from registry.cli.command import Result, device_option, plugin_option, reports
from registry.server.limits import MIB, Limits
from registry.server.trial_options import TrialOptions

_SHARE = click.FloatRange(0, 1, min_open=True)


@click.command(context_settings={"show_default": True})
@click.argument("models", metavar="[NAME=]URI...", nargs=-1, required=True)
@click.option("--host", default="127.0.0.1", help="The address to listen on; 0.0.0.0 for every one.")
@click.option("--port", default=8080, type=click.IntRange(0, 65535), help="0 takes any free one.")
@click.option("--allow-host", metavar="NAME", multiple=True, help="Answer requests for this host; * is a wildcard.")
@click.option("--allow-origin", metavar="URL", multiple=True, help="Let the web pages of this origin call, with CORS.")
@click.option("--interval", default=5.0, metavar="SECONDS", help="Between two checks of the registry.")
@click.option("--allow-new-vectors", is_flag=True, help="Follow a promotion to an encoder that needs a new index.")
@click.option("--allow-dimensions", is_flag=True, help="Shorten any encoder's vectors on request, Matryoshka or not.")
@click.option(
    "--audit-share",
    default=TrialOptions.audit_share,
    type=click.FloatRange(0, 1),
    help="Of a reduced variant's requests, to check against onnx; 0 is off.",
)
@click.option("--canary", metavar="NAME=URI", multiple=True, help="Let a candidate answer some of NAME's requests.")
@click.option("--canary-share", default=TrialOptions.canary_share, type=_SHARE, help="Of the requests.")
@click.option("--shadow", metavar="NAME=URI", multiple=True, help="Try a candidate on NAME's requests, unseen.")
@click.option("--shadow-share", default=TrialOptions.shadow_share, type=_SHARE, help="Of the requests.")
@click.option("--max-body", default=Limits.body // MIB, type=click.IntRange(1), metavar="MIB", help="Of a request.")
@click.option("--max-items", default=Limits.items, type=click.IntRange(1), metavar="N", help="In a request.")
@click.option("--max-queue", default=Limits.queue, type=click.IntRange(1), metavar="N", help="Requests of a model.")
@device_option("Where the models run.")
@click.option("--variant", show_default="the best that passed", help="Serve this variant of every model.")
@click.option("--threads", type=click.IntRange(1, 1024), show_default="the CPUs that this process may use")
@click.option("--policy", metavar="FILE", show_default="ORTSHIP_POLICY", help="Serve only what meets this policy.")
@plugin_option
@reports
def serve(models: tuple[str, ...], max_body: int, max_items: int, max_queue: int, **options: Any) -> Result:
    """Serve models over HTTP, and follow their promotions.

    URI is models:/NAME/STAGE, models:/NAME@ALIAS, models:/NAME/VERSION or a pulled folder. Callers use the model's
    registered name, or the NAME before it. /docs lists the routes. With ORTSHIP_API_KEY set, all but health need
    it as a bearer token.
    """
    trials = TrialOptions(
        canaries=_candidates("--canary", options.pop("canary")),
        shadows=_candidates("--shadow", options.pop("shadow")),
        audit_share=options.pop("audit_share"),
        canary_share=options.pop("canary_share"),
        shadow_share=options.pop("shadow_share"),
    )
    from registry.server import run

    limits = Limits(max_body * MIB, max_items, max_queue)
    run.serve([_split_name(model) for model in models], limits=limits, trials=trials, **options)
    return Result({"stopped": True}, [])


def _candidates(option: str, arguments: tuple[str, ...]) -> dict[str, str]:
    candidates: dict[str, str] = {}
    for argument in arguments:
        name, _, uri = argument.partition("=")
        if not name or not uri or name in candidates:
            raise click.UsageError(f"{option} takes NAME=URI, at most once for each NAME that is served.")
        candidates[name] = uri
    return candidates


def _split_name(argument: str) -> tuple[str | None, str]:
    """A folder such as `step=400` is a URI, and has no name before it."""
    named = re.fullmatch(r"([^/\\:=]+)=(.+)", argument)
    if named is None or Path(argument).is_dir():
        return None, argument
    return named[1], named[2]
