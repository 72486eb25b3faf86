"""Other kinds of watcher, shown as watchers of the writer's keys, so that one judge fits all."""

import types


def listening_to_states(listener):
    """A function that takes each new state of the keys, and gives `listener` the change."""
    last = {}

    def hear(keys, snapshot=None):
        nonlocal last
        before, last = last, keys
        listener(
            types.SimpleNamespace(
                added={key: keys[key] for key in keys.keys() - before},
                updated={key: keys[key] for key in keys.keys() & before},
                removed=dict.fromkeys(before.keys() - keys),
                snapshot=keys if snapshot is None else snapshot,
            )
        )

    return hear


class ConfigView:
    def __init__(self, client):
        def parse(texts):
            return {f"k/{key}": text.encode() for key, text in texts.items()}

        self._config = client.watch_config(["defaults/", "k/"], parse=parse)

    @property
    def status(self):
        return self._config.status

    def snapshot(self):
        return self._config.value

    def subscribe(self, listener):
        self._config.subscribe(listening_to_states(listener))
