"""The process that fits a route's labels, apart from the gateway and at low priority."""

import os
import pickle
import sys
import threading

_NICENESS = 10


def main() -> None:
    os.nice(_NICENESS)
    job = pickle.load(sys.stdin.buffer)  # from the gateway that started this, through a pipe
    threading.Thread(target=_end_with_the_gateway, daemon=True).start()

    # Only now, since they are slow to import.
    from proberoute.learn.refit import refit
    from proberoute.probes.errors import ProberouteError

    try:
        print(refit(job))
    except ProberouteError as error:
        print(error)
        sys.exit(1)


def _end_with_the_gateway() -> None:
    """Even if that is killed. The store is changed in one transaction, so stopping loses only work."""
    os.read(sys.stdin.fileno(), 1)
    os._exit(1)


if __name__ == "__main__":
    main()
