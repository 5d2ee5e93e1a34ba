"""What concerns a whole interpreter: signals, the exit, the log and the program."""

import contextlib
import os
import signal
import subprocess
import sys
import textwrap

import pytest
import tensorverbs
from conftest import LIMIT, environments

PROGRAM = [sys.executable, "-m", "tensorverbs"]
NODES = "one, other = tensorverbs.Node(), tensorverbs.Node()\n"
CONNECT = "one.connect(other.peer.address).wait()\n"


def script(*parts):
    imports = "import asyncio, logging, os, sys, threading, time, tensorverbs\n"
    return [sys.executable, "-c", imports + "".join(map(textwrap.dedent, parts))]


@contextlib.contextmanager
def started(command, environment):
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    # A shell ignores this signal in its background jobs, and a child would inherit that.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    with subprocess.Popen(command, env=os.environ | environment, text=True, **pipes) as process:
        try:
            yield process
        finally:
            process.kill()


def finished(command, **settings):
    """The exit status, the output and the errors."""
    with started(command, environments(1, **settings)[0]) as process:
        output, errors = process.communicate(timeout=LIMIT)
        return process.returncode, output, errors


@pytest.mark.parametrize(
    ("before", "call"),
    [
        ("", "tensorverbs.join()"),
        ("group = tensorverbs.join()", "group.all_reduce(bytearray(4))"),
        ("group = tensorverbs.join()", "group.barrier(async_op=True).wait()"),
        (NODES, "one.accept().wait()"),
        (NODES + "async def main(): await one.accept()", "asyncio.run(main())"),
        (NODES + "sending = one.send(other.peer, 'x', b'1')", "one.close()"),
    ],
    ids=["join", "collective", "started collective", "wait", "await", "close"],
)
def test_ctrl_c_ends_a_wait_within_a_second(before, call):
    interrupted = f"""
        def interrupt():
            global sent
            sent = time.monotonic()
            os.kill(os.getpid(), 2)

        threading.Timer(0.2, interrupt).start()
        try:
            {call}
        except KeyboardInterrupt:
            print(time.monotonic() - sent)
    """
    first, second = environments(2)
    with started(script(before, interrupted), first) as process, contextlib.ExitStack() as others:
        if "join" in before:
            others.enter_context(started(script(before, "\nsys.stdin.read()"), second))
        output, errors = process.communicate(timeout=LIMIT)
        assert (process.returncode, errors) == (0, "")
        assert float(output) < 1


def test_an_exit_with_work_pending_is_clean(link):
    pending = """
        group = tensorverbs.join()
        node, peer = group.node, group.peer(1)
        kept = [group.all_reduce(bytearray(1 << 20), async_op=True), node.recv_into(peer, "x", bytearray(1 << 20))]
        kept += [node.send(peer, "y", bytes(1 << 20)), node.export(bytearray(8), writable=True, shared=True)]
        node.publish("model", {"w": bytes(8)}, copy=False)
        for call in (lambda: node.next_notice().wait(), group.barrier):
            threading.Thread(target=call, daemon=True).start()
        time.sleep(0.1)
        sys.exit(7)
    """
    first, second = environments(2, link=link)
    with started(script("group = tensorverbs.join()\nsys.stdin.read()"), second), started(script(pending), first) as it:
        assert (it.communicate(timeout=LIMIT), it.returncode) == (("", ""), 7)


LOG_TO_OUTPUT = 'logging.basicConfig(stream=sys.stdout, format="%(name)s %(levelname)s %(message)s")\n'


def test_the_log_has_only_warnings_by_default():
    assert finished(script(LOG_TO_OUTPUT, NODES, CONNECT)) == (0, "", "")
    status, output, errors = finished(script(LOG_TO_OUTPUT, NODES, CONNECT), timeuot=3)
    assert (status, errors) == (0, "")
    [line] = output.splitlines()
    assert line.startswith("tensorverbs WARNING ") and "TENSORVERBS_TIMEOUT" in line


def test_the_variable_chooses_the_events():
    status, output, _ = finished(script(LOG_TO_OUTPUT, NODES, CONNECT), log=" Warn, cm-endpoint=INFO")
    assert status == 0 and {tuple(line.split(":")[0].split()) for line in output.splitlines()} == {
        ("tensorverbs", "INFO", "cm_endpoint")
    }
    quiet = 'logging.getLogger("tensorverbs").setLevel("WARNING")\n'
    assert finished(script(LOG_TO_OUTPUT, quiet, NODES, CONNECT), log="info") == (0, "", "")


def test_the_log_shows_with_no_handler():
    status, _, errors = finished(script(NODES, CONNECT), log="info")
    assert status == 0 and errors.startswith("tensorverbs: INFO ")


def test_a_bad_filter_is_refused():
    status, _, errors = finished(script(NODES), log="dbug")
    assert status == 1 and "SettingError" in errors and "TENSORVERBS_LOG" in errors


def test_a_forked_child_has_a_log_of_its_own():
    fork = """
        logging.basicConfig(stream=sys.stdout, format="%(process)d")
        parent = tensorverbs.Node()
        if child := os.fork():
            print(child, os.waitpid(child, 0)[1])
            sys.exit()
    """
    status, output, _ = finished(script(fork, NODES, CONNECT), log="info")
    *events, ending = output.splitlines()
    child, child_status = ending.split()
    assert (status, child_status) == (0, "0") and child in events


def test_a_stuck_handler_holds_up_no_transfer_and_the_loss_is_reported():
    flood = """
        free = threading.Event()
        logging.getLogger("tensorverbs").addFilter(lambda record: free.wait() and "dropped" in record.getMessage())
        one, other = tensorverbs.Node(), tensorverbs.Node()
        for _ in range(10_000):
            one.send(other.peer, "x" * 200, b"1")
            other.recv(one.peer, "x" * 200).wait()
        free.set()
    """
    status, output, _ = finished(script(LOG_TO_OUTPUT, flood), log="trace")
    assert status == 0 and "events were dropped" in output


def test_an_exit_that_drops_no_handle_still_finishes_what_nobody_waited_for():
    rank = """
        def idle():
            time.sleep(1000)
        threading.Thread(target=idle, daemon=True).start()
        group, values = tensorverbs.join(), bytearray([1] * 1_000_000)
        if group.rank == 0:
            group.all_reduce(values, async_op=True)
            group.send(b"last words", 1)
        else:
            time.sleep(0.2)
            group.all_reduce(values)
            group.recv(words := bytearray(10), 0).wait()
            print(values[0], words.decode())
    """
    first, second = environments(2)
    with started(script(rank), first) as sender, started(script(rank), second) as receiver:
        assert receiver.communicate(timeout=LIMIT) == ("2 last words\n", "")
        assert sender.wait(LIMIT) == 0


def test_the_program_has_its_exit_statuses(tmp_path):
    assert finished([*PROGRAM, "--version"]) == (0, f"tensorverbs {tensorverbs.__version__}\n", "")
    status, _, errors = finished([*PROGRAM, "lunch"])
    assert status == 2 and "Usage: tensorverbs " in errors
    status, _, errors = finished([*PROGRAM, "serve", "--listen", "127.0.0.1:0", os.fsencode(tmp_path) + b"/\xff"])
    assert status == 1 and errors.startswith("tensorverbs: ") and str(tmp_path) in errors


def test_the_program_launches_ranks():
    body = "group = tensorverbs.join()\ngroup.all_reduce(got := bytearray([group.rank + 1]))\nprint('sum', got[0])"
    status, output, _ = finished([*PROGRAM, "launch", "--ranks", "2", "--", *script(body)])
    assert status == 0 and output.count("sum 3\n") == 2
    assert finished([*PROGRAM, "launch", "--ranks", "2", "--", "false"])[0] == 1


def test_ranks_inherit_no_signal_that_the_interpreter_ignores():
    status, output, _ = finished([*PROGRAM, "launch", "--ranks", "1", "--", "grep", "SigIgn", "/proc/self/status"])
    assert status == 0 and int(output.split()[-1], 16) & (1 << signal.SIGXFSZ - 1 | 1 << signal.SIGPIPE - 1) == 0


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_the_launcher_passes_a_signal_on(number):
    rank = script(f"import signal\nsignal.signal({number:d}, lambda *_: sys.exit('told'))\n", "print(flush=True)\n")
    rank[-1] += "while True: time.sleep(0.05)"
    with started([*PROGRAM, "launch", "--ranks", "1", "--", *rank], {}) as launcher:
        launcher.stdout.readline()
        launcher.send_signal(number)
        _, errors = launcher.communicate(timeout=LIMIT)
        assert "told" in errors and "Traceback" not in errors and launcher.returncode != 0


@pytest.mark.parametrize("as_script", [False, True])
def test_bench_starts_the_program_again_for_its_ranks(as_script, tmp_path):
    (tmp_path / "program").write_text("import sys\nfrom tensorverbs.__main__ import main\nsys.exit(main())\n")
    program = [sys.executable, tmp_path / "program"] if as_script else PROGRAM
    status, output, errors = finished([*program, "bench", "allreduce", "--ranks", "2", "--bytes", "4KiB"])
    assert status == 0 and "allreduce: ranks 2" in output, errors


def test_the_exit_waits_for_an_array_that_is_being_freed_in_the_background():
    body = """
        import weakref
        class Array(bytearray): pass
        def free():
            freeing.set()
            time.sleep(0.3)
            print("freed")
        array, freeing = Array(1000), threading.Event()
        watcher = weakref.ref(array, lambda _: free())
        one.export(array, expires_in=0.2).released()
        del array
        assert freeing.wait(10)
    """
    assert finished(script(NODES, body)) == (0, "freed\n", "")
