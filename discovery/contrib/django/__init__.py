"""A Django app. Add "discovery.contrib.django" to INSTALLED_APPS, and set DISCOVERY."""

from discovery import Client

from .._extras import needing

with needing("django"):
    from django.http import HttpRequest, JsonResponse

from ._setting import BadSetting, get_web_app

__all__ = ["BadSetting", "get_client", "health"]


def get_client() -> Client:
    """Return the client for the DISCOVERY setting. This starts no thread and needs no registry."""
    return get_web_app().client


def health(request: HttpRequest) -> JsonResponse:
    """A view that reports the state of this process's watches as JSON.

    The status is 503 while a service in DISCOVERY["SERVICES"] has no snapshot yet, or one that is
    older than DISCOVERY["HEALTH_MAX_AGE"]. Otherwise it is 200.
    """
    report, status = get_web_app().health()
    return JsonResponse(report, status=status, headers={"Cache-Control": "no-store"})
