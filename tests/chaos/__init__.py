"""Seeded random faults on real clusters, judged by an independent history."""
