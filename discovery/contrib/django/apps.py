"""Start-up and system checks. Neither starts a thread or touches the network."""

import contextlib

from django.apps import AppConfig
from django.core import checks
from django.core.signals import setting_changed

from ._setting import BadSetting, follow_setting, get_web_app


class DiscoveryConfig(AppConfig):
    name = "discovery.contrib.django"
    label = "discovery"

    def ready(self) -> None:
        checks.register(_check_setting, "discovery")
        checks.register(_check_deployment, "discovery", deploy=True)
        setting_changed.connect(follow_setting)
        with contextlib.suppress(BadSetting):  # the check reports it, and so does the first use
            get_web_app()  # so that a gunicorn worker finds the watches when it boots


def _check_setting(**arguments: object) -> list[checks.CheckMessage]:
    try:
        get_web_app()
    except BadSetting as error:
        return [checks.Error(str(error), id="discovery.E001")]
    return []


def _check_deployment(**arguments: object) -> list[checks.CheckMessage]:
    if _check_setting():
        return []
    settings = get_web_app().client.backend.settings
    if settings.url.backend == "memory":
        message = "DISCOVERY uses memory://, so each worker has an empty registry of its own."
        return [checks.Warning(message, id="discovery.W001")]
    if not settings.cache_dir:
        message = "A worker that boots during an outage of the registry will know no instances."
        hint = "Set 'cache_dir' in DISCOVERY['OPTIONS']."
        return [checks.Warning(message, hint=hint, id="discovery.W002")]
    return []
