"""The `tensorverbs` program."""

import signal
import sys

from . import _native


def main() -> int:
    """Runs the program on this process's arguments, and returns its exit status."""
    # Undo what the interpreter has done to the signals, which the ranks of `launch` would inherit.
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
    arguments = sys.argv[1:]
    itself = [sys.executable, *sys.orig_argv[1 : len(sys.orig_argv) - len(arguments)]]
    return _native._run_program(arguments, itself)


if __name__ == "__main__":
    sys.exit(main())
