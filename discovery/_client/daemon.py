"""The main function of a relay that a worker has started."""

import logging.handlers
import os
import sys
from collections.abc import Mapping

from .._helpers import send_reply
from .._model import DiscoveryError, Refused
from .sharing import open_relay

LOG_FORMAT = "[%(asctime)s] [%(process)d] [%(levelname)s] %(message)s"
LOG_BYTES = 2**20


def serve(url: str, options: Mapping[str, str], log_file: str) -> None:
    os.umask(0o077)
    handler = logging.handlers.RotatingFileHandler(
        log_file, maxBytes=LOG_BYTES, backupCount=1, encoding="utf-8", errors="backslashreplace"
    )
    logging.basicConfig(level=logging.INFO, format=LOG_FORMAT, handlers=[handler])
    try:
        try:
            server = open_relay(url, options, log_file)
        except Refused:  # another relay was quicker, and will do as well
            server = None
        send_reply("listening")
        with open(os.devnull, "rb") as nothing:
            os.dup2(nothing.fileno(), 0)
        if server:
            server.run()
    except DiscoveryError as error:
        logging.getLogger("discovery").warning("the relay is exiting: %s", error)
        sys.exit(1)
