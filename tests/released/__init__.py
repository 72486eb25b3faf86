"""What the releases offered and stored. Every later release must pass these tests.

Release 0.1.0 (commit 8e94e8c) wrote the files in data/, and discovery_sqlite/ is its example
backend. Release 0.2.0 (commit fd66696) wrote those in data/0.2.0/. Never edit or regenerate them: a
new release adds files of its own.
"""
