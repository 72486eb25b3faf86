"""A Flask extension. docs/deployment.md lists its `DISCOVERY_*` settings."""

from discovery import Client, ConfigError

from ._extras import needing
from ._webapp import WebApp

with needing("flask"):
    import flask

__all__ = ["Discovery"]


class Discovery:
    """A Flask extension that gives each app a `discovery.Client`, made from the app's config.

    It reads DISCOVERY_URL, DISCOVERY_OPTIONS, DISCOVERY_SERVICES, DISCOVERY_HEALTH_PATH and
    DISCOVERY_HEALTH_MAX_AGE. Setting it up starts no thread and does not contact the registry.
    """

    def __init__(self, app: flask.Flask | None = None) -> None:
        self._app = app
        if app is not None:
            self.init_app(app)

    def init_app(self, app: flask.Flask) -> None:
        web_app = app.extensions["discovery"] = WebApp(
            app.config.get("DISCOVERY_URL"),
            app.config.get("DISCOVERY_OPTIONS", {}),
            app.config.get("DISCOVERY_SERVICES", ()),
            app.config.get("DISCOVERY_HEALTH_MAX_AGE"),
        )

        def health() -> tuple[dict[str, object], int, dict[str, str]]:
            return *web_app.health(), {"Cache-Control": "no-store"}

        if path := app.config.get("DISCOVERY_HEALTH_PATH"):
            app.add_url_rule(path, "discovery_health", health)

    @property
    def client(self) -> Client:
        """The current app's client. Outside an app context, that of the app in `Discovery(app)`."""
        app = flask.current_app if flask.has_app_context() else self._app
        if app is None or "discovery" not in app.extensions:
            raise ConfigError("call init_app(app) first, and use .client in that app's context")
        web_app: WebApp = app.extensions["discovery"]
        return web_app.client
