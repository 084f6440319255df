"""Find a request's route. Starlette's router would try a pattern for each route in turn, and slow every request."""

from collections.abc import Sequence

from starlette.responses import Response
from starlette.routing import compile_path

from registry.server.exchange import HttpError, Request, Route


class Router:
    def __init__(self, routes: Sequence[Route]) -> None:
        """A path with no parameters comes before any that has some. Of those, the first that matches counts."""
        by_path: dict[str, dict[str, Route]] = {}
        for route in routes:
            by_path.setdefault(route.path, {})[route.method] = route
        self._fixed = {path: by_method for path, by_method in by_path.items() if "{" not in path}
        self._patterns = [(compile_path(path)[0], by_method) for path, by_method in by_path.items() if "{" in path]

    def find(self, method: str, path: str) -> tuple[Route, dict[str, str]]:
        """The route and the path's parameters. Where the path does not take this method, it is one of another."""
        if path in self._fixed:
            return _route_for(method, self._fixed[path]), {}
        for pattern, by_method in self._patterns:
            if match := pattern.match(path):
                return _route_for(method, by_method), match.groupdict()
        return _UNKNOWN, {}


def _route_for(method: str, by_method: dict[str, Route]) -> Route:
    return by_method.get("GET" if method == "HEAD" else method) or next(iter(by_method.values()))


def _no_such_route(request: Request) -> Response:
    raise HttpError(404, "There is no such route. /docs lists them.")


_UNKNOWN = Route("", "unknown", "", _no_such_route)
