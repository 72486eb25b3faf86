"""Kubernetes as a registry: EndpointSlices for services, and Leases for locks."""

from .backend import KubernetesBackend

__all__ = ["KubernetesBackend"]
