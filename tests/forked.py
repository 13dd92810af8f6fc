"""Real processes that start in a moment, because they are forked from one that has imported torch.

A new interpreter spends ten seconds on imports, and torchrun some more. Use `kit.Process` only
where the launcher or the interpreter's own start is what a test is about.

    with Forked(["-m", "pretrain", "--config", config], tmp_path / "log", ranks=2) as job:
        assert job.wait() == [0, 0], job.output

Unlike torchrun, this does not end the other ranks when one fails. A variable that a library reads
on import, such as HF_ENDPOINT, has no effect here.
"""

import multiprocessing
import os
import runpy
import socket
import sys
import time

import psutil

PRELOADED = [
    "pretrain.training.loop",
    "pretrain.verdict.report",
    "glue_eval.finetuning.worker",
    "transformers.models.bert.modeling_bert",
    "transformers.models.auto.tokenization_auto",
]
CONTEXT = multiprocessing.get_context("forkserver" if sys.platform == "linux" else "spawn")
if sys.platform == "linux":
    CONTEXT.set_forkserver_preload(PRELOADED)


def _run(arguments, environment, folder, log):
    os.environ.clear()
    os.environ.update(environment)
    os.chdir(folder)
    descriptor = os.open(log, os.O_WRONLY | os.O_APPEND)
    os.dup2(descriptor, 1)
    os.dup2(descriptor, 2)
    if arguments[0] == "-m":
        sys.argv = arguments[1:]
        runpy.run_module(arguments[1], run_name="__main__")
    else:
        sys.argv = arguments
        runpy.run_path(arguments[0], run_name="__main__")


def _loopback_store():
    """Return a store for the ranks to meet at, as torchrun's agent keeps one."""
    import torch.distributed  # Tests of one process may do without torch.

    listener = socket.create_server(("127.0.0.1", 0))
    return torch.distributed.TCPStore(
        *listener.getsockname(),
        is_master=True,
        wait_for_workers=False,
        master_listen_fd=listener.detach(),
    )


def _rank_variables(ranks, port):
    """Return what torchrun would add to each rank's environment."""
    shared = {
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(port),
        "TORCHELASTIC_USE_AGENT_STORE": "True",
        "GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0",
        "WORLD_SIZE": str(ranks),
        "LOCAL_WORLD_SIZE": str(ranks),
    }
    return [shared | {"RANK": str(rank), "LOCAL_RANK": str(rank)} for rank in range(ranks)]


class Forked:
    """Runs `python ARGUMENTS` on each rank. Leaving the block kills whatever is left of them."""

    def __init__(self, arguments, log, *, ranks=1, env=None, cwd="."):
        self.log = log
        log.write_bytes(b"")
        words = [str(word) for word in arguments]
        self._store = _loopback_store() if ranks > 1 else None
        variables = _rank_variables(ranks, self._store.port) if ranks > 1 else [{}]
        self.ranks = [
            CONTEXT.Process(target=_run, args=(words, os.environ | own | (env or {}), cwd, log))
            for own in variables
        ]
        for rank in self.ranks:
            rank.start()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for rank in self.ranks:
            rank.kill()
            rank.join()
        self._store = None

    @property
    def output(self):
        return self.log.read_text(encoding="utf-8", errors="replace")

    def process(self, rank=0):
        return psutil.Process(self.ranks[rank].pid)

    def wait_until(self, condition, timeout_s=240):
        deadline = time.monotonic() + timeout_s
        while not condition():
            assert all(rank.is_alive() for rank in self.ranks), self.output
            assert time.monotonic() < deadline, self.output
            time.sleep(0.002)

    def wait(self, timeout_s=300):
        """Return each rank's exit status, or None for one that is still running."""
        for rank in self.ranks:
            rank.join(timeout_s)
        return [rank.exitcode for rank in self.ranks]


def run(arguments, log, **options):
    """Run to a successful end, and return the output."""
    with Forked(arguments, log, **options) as job:
        assert set(job.wait()) == {0}, job.output
    return job.output
