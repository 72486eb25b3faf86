"""What release 0.1.0 (commit 8e94e8c) offered and stored. Every later release must pass these.

That commit wrote the files in data/, and discovery_sqlite/ is its example backend. Never edit or
regenerate them: a new release adds files of its own.
"""
