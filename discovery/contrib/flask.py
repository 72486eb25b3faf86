"""A Flask extension. docs/deployment.md lists its `DISCOVERY_*` settings."""

from discovery import Client, ConfigError

from ._extras import needing
from ._webapp import WebApp

with needing("flask"):
    import flask

__all__ = ["Discovery"]


class Discovery:
    """Gives each app a client. Setting it up starts no thread and needs no registry."""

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
        """That of the current app, or else of the app that this was made with."""
        app = flask.current_app if flask.has_app_context() else self._app
        if app is None or "discovery" not in app.extensions:
            raise ConfigError("call init_app(app) first, and use .client in that app's context")
        web_app: WebApp = app.extensions["discovery"]
        return web_app.client
