"""The process of the `darknet-py` command, which `python -m darknet_py` starts too."""

import atexit
import gc


def run() -> None:
    # Searching the imported modules for garbage, as they load and again at the end, takes a quarter of a short run.
    gc.set_threshold(20_000)
    atexit.register(gc.freeze)
    from .cli.main import main

    main(prog_name="darknet-py")


if __name__ == "__main__":
    run()
