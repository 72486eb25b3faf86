"""Glue for other libraries. Each module needs its own, and the core imports none of them."""
