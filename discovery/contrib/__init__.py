"""Integrations with other libraries. Each needs its library installed, and the core uses none."""
