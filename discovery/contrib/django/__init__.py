"""A Django app. Add "discovery.contrib.django" to INSTALLED_APPS, and set DISCOVERY."""

from discovery import Client

from .._extras import needing

with needing("django"):
    from django.http import HttpRequest, JsonResponse

from ._setting import BadSetting, get_web_app

__all__ = ["BadSetting", "get_client", "health"]


def get_client() -> Client:
    """The project's client. Getting it starts no thread and needs no registry."""
    return get_web_app().client


def health(request: HttpRequest) -> JsonResponse:
    """A view: 503 while one of SERVICES is unknown, or older than HEALTH_MAX_AGE. Else 200."""
    report, status = get_web_app().health()
    return JsonResponse(report, status=status, headers={"Cache-Control": "no-store"})
