"""A process that only watches: `python idle_worker.py URL ROOT SERVICE...`.

It imports nothing but the library, whichever release that is, so its memory is a worker's. It
answers each line of input with the CPU time that it has used.
"""

import sys
import time

import discovery

if __name__ == "__main__":
    url, root, *services = sys.argv[1:]
    with discovery.Client(url, root=None if url.startswith("consul") else root) as client:
        for service in services:
            client.watch_service(service).wait_ready()
        for _ in sys.stdin:
            print(time.process_time(), flush=True)
