"""The embedded models' process. Its one line of output is "ready", or why it is not."""

import json
import os
import socket
import sys
import threading
from contextlib import redirect_stdout
from pathlib import Path

from proberoute.probes.errors import ProberouteError


def main() -> None:
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    import uvicorn

    from proberoute.backends.embedded.endpoint import create_app
    from proberoute.backends.embedded.model import ChatModel

    try:
        with redirect_stdout(sys.stderr):
            models = {name: ChatModel(Path(folder)) for name, folder in json.loads(sys.argv[1]).items()}
    except ProberouteError as error:
        print(error)
        return
    listener = socket.socket(fileno=int(sys.argv[2]))
    config = uvicorn.Config(create_app(models), log_level="error", timeout_keep_alive=75)
    print("ready", flush=True)
    uvicorn.Server(config).run([listener])


def _exit_with_parent() -> None:
    os.read(sys.stdin.fileno(), 1)
    os._exit(0)


if __name__ == "__main__":
    main()
