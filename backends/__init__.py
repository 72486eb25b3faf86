"""The backends that come with `discovery`. It finds them by their entry points."""
