"""Reading, confirming and following Services by their EndpointSlices."""

import collections
import math
import time
from collections.abc import Collection, Iterator, Mapping, Sequence

import msgspec

from discovery.backend import Batch, Position, Stream, Unavailable, paced

from .api import Api, Request, Resource
from .names import split_service
from .slices import NO_SLICE, SERVICE_LABEL, Copy, Health, Object, Slice, Slices, choose, entry
from .watch import Event, Watch

MAX_HOLD = 0.5
NO_NAME = "discovery-mark"  # no slice has this name, so listing it gives only the current version
_METADATA = "application/json;as=PartialObjectMetadataList;g=meta.k8s.io;v=v1,application/json"


class _Version(msgspec.Struct, rename="camel"):
    resource_version: int


class _List(msgspec.Struct):
    metadata: _Version
    items: list[Object] | None


def _resource(namespace: str) -> Resource:
    return Resource("discovery.k8s.io", "endpointslices", "list and watch", namespace)


def _of_services(namespace: str, names: Collection[str]) -> Request:
    """Build the request for these Services' slices, or for all Services' if `names` is empty."""
    selector = f"{SERVICE_LABEL} in ({','.join(sorted(names))})" if names else SERVICE_LABEL
    return Request(_resource(namespace), params={"labelSelector": selector})


def _by_name(namespace: str, name: str, **params: object) -> Request:
    params["fieldSelector"] = f"metadata.name={name}"
    return Request(_resource(namespace), params=params, accept=_METADATA)


def _by_service(found: _List) -> dict[str, list[Object]]:
    groups = collections.defaultdict(list)
    for each in found.items or ():
        groups[each.metadata.labels.get(SERVICE_LABEL, "")].append(each)
    return groups


def _versions(objects: Sequence[Object] | None) -> dict[str, int]:
    return {each.metadata.name: each.metadata.resource_version for each in objects or ()}


def _slices(objects: Sequence[Object] | None) -> Slices:
    return {each.metadata.name: Slice.of(each) for each in objects or ()}


class Services:
    """Reads and follows Services. Each batch's `context` holds the slices it was made from."""

    def __init__(self, api: Api, namespace: str) -> None:
        self._api = api
        self._namespace = namespace

    def read(self, service: str) -> Batch:
        namespace, name = split_service(service, self._namespace)
        found = self._checked_list(namespace, _of_services(namespace, [name]))
        slices = _slices(found.items)
        entries = (entry(service, slices, *each) for each in paced(choose(slices).items()))
        listed = [each for each in entries if each.value is not None]
        return Batch(found.metadata.resource_version, listed, complete=True, context=slices)

    def follow(self, service: str, position: Position) -> Stream:
        namespace, name = split_service(service, self._namespace)
        request = _of_services(namespace, [name])
        params = {**request.params, "resourceVersion": position.revision}
        return _SliceWatch(self._api, request._replace(params=params), service, position.context)

    def probe(self, service: str) -> int:
        namespace, _ = split_service(service, self._namespace)
        return self._checked_list(namespace, _by_name(namespace, NO_NAME)).metadata.resource_version

    def confirm(self, held: Sequence[tuple[str, Slices]]) -> list[int | None]:
        """Return the current version for each unchanged service, and None for each changed one."""
        # This takes one list request per namespace, which fetches only the slices' metadata.
        places = [split_service(service, self._namespace) for service, _ in held]
        names = collections.defaultdict(set)
        for namespace, name in places:
            names[namespace].add(name)
        requests = [_of_services(*each)._replace(accept=_METADATA) for each in names.items()]
        lists = dict(zip(names, self._list(requests), strict=True))
        groups = {namespace: _by_service(found) for namespace, found in lists.items()}
        return [
            lists[namespace].metadata.resource_version
            if _versions(groups[namespace][name]) == {key: s.version for key, s in slices.items()}
            else None
            for (namespace, name), (_, slices) in zip(places, held, strict=True)
        ]

    def names(self) -> list[str]:
        (found,) = self._list([_of_services(self._namespace, ())._replace(accept=_METADATA)])
        return list(_by_service(found))

    def all_slices(self) -> Mapping[str, Slices]:
        (found,) = self._list([_of_services(self._namespace, ())])
        return {name: _slices(objects) for name, objects in _by_service(found).items()}

    def _list(self, requests: Sequence[Request]) -> list[_List]:
        return [self._api.decode(each.buffer, _List) for each in self._api.send_all(requests)]

    def _checked_list(self, namespace: str, request: Request) -> _List:
        """Send a list request, and raise `Unavailable` if its result disagrees with etcd.

        Lists and watches come from the server's cache, which is wrong after etcd is restored. But a
        list of one name at an exact version comes from etcd. Such lists check that etcd knows the
        version that the cache has reached, and has each slice as the cache has it.
        """
        cached, found = self._list([_by_name(namespace, NO_NAME, resourceVersion=0), request])
        version, claimed = found.metadata.resource_version, _versions(found.items)
        asked = dict.fromkeys(claimed, version)
        asked[NO_NAME] = max(version, cached.metadata.resource_version)
        checks = [
            _by_name(namespace, name, resourceVersion=at, resourceVersionMatch="Exact")
            for name, at in asked.items()
        ]
        stored: dict[str, int] = {}
        for reply in self._api.send_all([each._replace(expected=(200, 504)) for each in checks]):
            if reply.code == 200:
                stored |= _versions(self._api.decode(reply.buffer, _List).items)
            elif b"ResourceVersionTooLarge" in reply.body:
                raise self._wrong_cache()
            else:
                raise Unavailable(f"{self._api.name} has had no answer from its etcd in time.")
        if not claimed.items() <= stored.items():
            raise self._wrong_cache()
        return found

    def _wrong_cache(self) -> Unavailable:
        return Unavailable(
            f"{self._api.name} has a cache that disagrees with its etcd, as it does after etcd was"
            " restored from a backup. Restart every apiserver."
        )


class _SliceWatch(Watch[Object]):
    """A watch on one Service's EndpointSlices.

    An endpoint that moves to another slice can be in neither for a moment. So a change that removes
    an endpoint is held back briefly, and delivered together with the changes that follow it.
    """

    def __init__(self, api: Api, request: Request, service: str, slices: Slices) -> None:
        super().__init__(api, request, Event[Object])
        self._service = service
        self._slices = slices
        self._version = 0
        self._hold = min(MAX_HOLD, api.settings.ttl / 10)
        self._held_until = -math.inf

    def is_receiving(self) -> bool:
        return super().is_receiving() or time.monotonic() < self._held_until

    def batches(self) -> Iterator[Batch]:
        while event := self.next_event(self._ends_at):
            copies = self._take_in(event)
            entries = [entry(self._service, self._slices, *each) for each in copies.items()]
            yield Batch(self._version, entries, context=self._slices)

    def _take_in(self, first: Event[Object]) -> dict[str, Copy | None]:
        """Apply `first`, and briefly wait for more events while an endpoint is missing.

        Return the chosen copy of each endpoint that the events changed, or None if it is gone.
        """
        before, changed, awaited = self._slices, set[str](), set[str]()
        latest = time.monotonic() + 2 * self._hold
        event: Event[Object] | None = first
        while event:
            changed |= self._apply(event)
            copies = dict.fromkeys(changed) | choose(self._slices, changed)
            if not (missing := _missing(before, copies)):
                break
            if not missing <= awaited:
                awaited, self._held_until = missing, min(latest, time.monotonic() + self._hold)
            is_due = time.monotonic() >= self._held_until
            event = None if is_due else self.next_event(self._held_until)
        self._held_until = -math.inf
        return copies

    def _apply(self, event: Event[Object]) -> set[str]:
        """Apply the event to the slices, and return the ids of the endpoints that it changed."""
        found, slices = event.object, dict(self._slices)
        old, new = slices.pop(found.metadata.name, NO_SLICE), NO_SLICE
        if event.type != "DELETED":
            new = slices[found.metadata.name] = Slice.of(found)
        self._slices, self._version = slices, found.metadata.resource_version
        return new.differences(old)


def _missing(before: Slices, copies: Mapping[str, Copy | None]) -> set[str]:
    """Return the ids of the endpoints that were listed, and have lost their preferred copy."""
    # An endpoint counts if it is in no slice, or if its best remaining copy has more drawbacks.
    doubtful = {id for id, copy in copies.items() if not copy or any(copy.drawbacks)}
    return {
        id
        for id, old in (choose(before, doubtful) if doubtful else {}).items()
        if old.health is not Health.ABSENT
        and (not (new := copies[id]) or new.drawbacks > old.drawbacks)
    }
