import httpx
from django.http import HttpRequest, HttpResponse
from django.urls import path

from discovery.contrib.django import get_client, health
from discovery.contrib.httpx import ServiceTransport

http = httpx.Client(transport=ServiceTransport(get_client()))


def index(request: HttpRequest) -> HttpResponse:
    return HttpResponse(http.get("http://api.service/").raise_for_status().content)


urlpatterns = [path("", index), path("health", health)]
