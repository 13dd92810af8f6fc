"""Building and reading stores with real processes: many at once, killed, in odd surroundings."""

import json
import os
import signal
import stat
import subprocess
import sys
import time
from collections import Counter
from contextlib import suppress

import psutil
import pytest

from data_utils.prepare import prepare
from data_utils.readers.reading import ReadSettings

# As a user would write it, with no __main__ guard.
SCRIPT = """
import json, sys
from data_utils.support.console import run_command
from data_utils.prepare import prepare
from data_utils.readers.reading import ReadSettings
from data_utils.tokenizing.tokenizer import Tokenizer
corpus, tokenizer, cache, workers = sys.argv[1:]
{before}
def main():
    store, built = prepare([corpus], Tokenizer(tokenizer), ReadSettings(), cache, int(workers))
    print(json.dumps(dict(key=store.key, built=built, tokens=len(store.tokens))))
    {after}
sys.exit(run_command(lambda _: main(), None))
"""
# Small pieces, in the workers too. Each part's maker signs a list, and holds on to its `pause`-th
# until `go` exists.
WATCH = """
import os, time, pathlib
from data_utils.building import workers as making
here = pathlib.Path(cache).parent
class Watched(making.PartBuilder):
    def __call__(self, job, advance):
        from data_utils.building import parts, workers
        workers.pieces.PIECE_BYTES = 100_000
        def write_part(path, *others):
            vars(self)["made"] = made = vars(self).get("made", 0) + 1
            if made == {pause}:
                # An unbuffered print writes twice, so two workers could share a line.
                os.write(2, b"building\\n")
                while not (here / "go").exists():
                    time.sleep(0.02)
            parts.write_part(path, *others)
            with (here / "made").open("a") as signed:
                print(os.getpid(), path.name, file=signed)
        workers.write_part = write_part
        super().__call__(job, advance)
making.PartBuilder, making.pieces.PIECE_BYTES, making.BYTES_WORTH_A_WORKER = Watched, 100_000, 1
"""


@pytest.fixture
def start(tmp_path, tokenizer):
    started = []

    def start(corpus, workers=1, before="", after="pass", env=None):
        script = tmp_path / f"script{len(started)}.py"
        script.write_text(SCRIPT.format(before=before, after=after), encoding="utf-8")
        command = [sys.executable, script, corpus, tokenizer.path, tmp_path / "cache", str(workers)]
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        started.append(
            subprocess.Popen(command, encoding="utf-8", env=os.environ | (env or {}), **pipes)
        )
        return started[-1]

    yield start
    for process in started:
        with process:
            process.kill()


@pytest.fixture(scope="module")
def large(tmp_path_factory, prose):
    """One file, of 12 pieces under WATCH."""
    path = tmp_path_factory.mktemp("large") / "a.txt"
    path.write_text("\n\n".join(prose(2200, seed) for seed in range(12)), encoding="utf-8")
    return path


def result(process):
    output, errors = process.communicate(timeout=300)
    assert process.returncode == 0, errors
    return json.loads(output.split("\n")[0])


def wait_for(process, words):
    assert any(words in line for line in process.stderr)


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def has_ended(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() == psutil.STATUS_ZOMBIE
    return True


def stores(tmp_path):
    return list(tmp_path.glob("cache/stores/[!.]*"))


def made(tmp_path):
    """Who made each part, and which."""
    return [
        tuple(line.split()) for line in (tmp_path / "made").read_text(encoding="ascii").splitlines()
    ]


@pytest.fixture
def whole_key(large, tokenizer, tmp_path):
    """That of the large file as one part."""
    return prepare([str(large)], tokenizer, ReadSettings(), tmp_path / "other", 1)[0].key


def test_one_file_keeps_every_worker_busy_and_gives_the_same_store(
    start, large, whole_key, tmp_path
):
    assert result(start(large, workers=3, before=WATCH.format(pause=0)))["key"] == whole_key
    assert sorted(Counter(maker for maker, _ in made(tmp_path)).values()) == [4, 4, 4]


def test_processes_on_a_cold_cache_share_the_parts_and_make_each_once(
    start, large, whole_key, tmp_path
):
    processes = [start(large, before=WATCH.format(pause=1)) for _ in range(4)]
    for process in processes:
        wait_for(process, "building")
    (tmp_path / "go").touch()
    results = list(map(result, processes))
    assert {one["key"] for one in results} == {whole_key}
    assert sum(one["built"] for one in results) == len(stores(tmp_path)) == 1
    makers, parts = zip(*made(tmp_path), strict=True)
    assert len(set(makers)) == 4 and len(parts) == len(set(parts)) == 12


def test_a_dead_ranks_part_falls_to_another_and_nothing_is_left_behind(
    start, large, whole_key, tmp_path
):
    killed = start(
        large, workers=2, before=WATCH.format(pause=3), env={"RANK": "1", "WORLD_SIZE": "2"}
    )
    wait_for(killed, "building")
    wait_for(killed, "building")
    workers = psutil.Process(killed.pid).children()
    waiting = start(large, before=WATCH.format(pause=0), env={"RANK": "0", "WORLD_SIZE": "2"})
    wait_for(waiting, "Waiting for another process")
    assert len(made(tmp_path)) == 10
    killed.kill()
    wait_until(lambda: workers and all(map(has_ended, workers)))

    assert result(waiting)["key"] == whole_key
    assert len(made(tmp_path)) == 12 and len(stores(tmp_path)) == 1
    assert {path.suffix for path in (tmp_path / "cache/parts").glob("*/[!.]*")} == {".json"}


@pytest.mark.parametrize(
    ("victim", "status", "message"), [("worker", 2, "status -9"), ("parent", 130, "interrupted")]
)
def test_a_build_that_is_ended_goes_on_from_there(
    start, large, whole_key, tmp_path, victim, status, message
):
    process = start(large, workers=2, before=WATCH.format(pause=4))
    wait_for(process, "building")
    wait_for(process, "building")
    workers = psutil.Process(process.pid).children()
    if victim == "worker":
        for worker in workers:
            worker.kill()
    else:
        process.send_signal(signal.SIGINT)
    _, errors = process.communicate(timeout=60)
    assert process.returncode == status and message in errors and "Traceback" not in errors
    assert not stores(tmp_path) and all(map(has_ended, workers)) and len(made(tmp_path)) == 6

    assert result(start(large, before=WATCH.format(pause=0)))["key"] == whole_key
    assert len(made(tmp_path)) == 12 and not list((tmp_path / "cache").rglob(".partial@*"))


@pytest.mark.parametrize(
    "flock", ["pass", "raise OSError(errno.ENOLCK, 'No locks')"], ids=["excludes nobody", "fails"]
)
def test_without_working_locks_one_whole_store_wins(start, write, prose, tmp_path, flock):
    broken = f"import errno, fcntl\ndef flock(*_): {flock}\nfcntl.flock = flock\n"
    path = write("a.txt", prose(50))
    processes = [start(path, before=broken + WATCH.format(pause=1)) for _ in range(2)]
    for process in processes:
        wait_for(process, "building")
    (tmp_path / "go").touch()
    assert len({result(process)["key"] for process in processes}) == len(stores(tmp_path)) == 1


def test_a_group_can_share_the_cache_and_a_read_only_cache_serves(start, write, tmp_path):
    assert result(start(write("a.txt", "River."), before="import os; os.umask(0o002)"))["built"]
    for path in (tmp_path / "cache").rglob("*"):
        assert path.stat().st_mode & stat.S_IRGRP and path.stat().st_mode & stat.S_IWGRP, path

    # Permissions do not bind root, so writes are refused as a read-only mount would.
    read_only = """
import errno, os
def refuse(event, arguments):
    writes = event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR)
    writes = writes or event in ("os.mkdir", "os.rename")
    if writes and str(arguments[0]).startswith(cache):
        raise OSError(errno.EROFS, "Read-only file system")
sys.addaudithook(refuse)
"""
    assert not result(start(write("elsewhere/a.txt", "River."), before=read_only))["built"]


def test_german_text_under_an_ascii_locale(start, write, build, tmp_path):
    path = write("grüße/größe.txt", "Grüße, “river”!")
    ascii_locale = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    process = start(
        "",
        before=f"corpus = {str(path.parent)!a}",
        after="print(store.describe())",
        env=ascii_locale,
    )
    output, errors = process.communicate(timeout=60)
    assert "“ river ”" in output and "größe.txt" in output, errors
    (tmp_path / "cache").rename(tmp_path / "first")
    assert build(path).key in output


def test_importing_and_a_warm_start_are_light(start, write, build):
    path = write("a.txt", "River.")
    build(path)
    heavy = {
        "torch",
        "transformers",
        "tokenizers",
        "pyarrow",
        "clevercsv",
        "sentencex",
        "huggingface_hub",
    }
    assert not result(start(path, after=f"assert not {heavy} & set(sys.modules)"))["built"]


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("megabytes", [48, pytest.param(200, marks=pytest.mark.slow)])
def test_memory_is_flat_on_one_endless_line(start, write, prose, tokenizer, megabytes):
    unit = prose(1000) + " "
    peaks = []
    for size in (16, megabytes):
        repeats = size * 10**6 // len(unit)
        process = start(
            write("a.txt", unit * repeats), after="print(open('/proc/self/status').read())"
        )
        output, _ = process.communicate()
        assert json.loads(output.split("\n")[0])["tokens"] == repeats * len(
            tokenizer.encode(unit)[0]
        )
        peaks.append(int(output.split("VmHWM:")[1].split()[0]))
    assert peaks[1] < 1.15 * peaks[0]


READERS = """
import multiprocessing, sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
import numpy as np
from data_utils.store import Store

def read(store, seed):
    import psutil
    def some(thread):
        starts = np.random.default_rng([seed, thread]).integers(len(store.tokens) - 64, size=300)
        return [(start, store.tokens[start : start + 64].tobytes()) for start in starts.tolist()]
    with ThreadPoolExecutor(3) as threads:
        found = sum(threads.map(some, range(3)), [])
    before = psutil.Process().memory_info()
    for start in range(0, len(store.tokens), 10_000):
        store.tokens[start : start + 10_000].max(), store.flags[start : start + 10_000].max()
    after = psutil.Process().memory_info()
    return found, (after.rss - after.shared) - (before.rss - before.shared)

if __name__ == "__main__":
    import pickle
    store = Store(sys.argv[1])
    assert len(pickle.dumps(store)) < 1000
    with multiprocessing.get_context(sys.argv[2]).Pool(2) as pool:
        results = pool.starmap(read, [(store, seed) for seed in range(4)])
    raw = b"".join(
        Path(store.path, "parts", name.decode()).read_bytes()[: 2 * tokens]
        for name, _, tokens in np.fromfile(store.path / "parts.bin", "S32,<i8,<i8")
    )
    for found, private_growth in results:
        assert all(data == raw[2 * start : 2 * start + 128] for start, data in found)
        assert private_growth < len(raw) / 4
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_processes_and_threads_read_exactly_and_share_the_memory(large, build, write):
    store = build(large, *(write(f"{copy}.txt", large.read_bytes()) for copy in range(2)))
    for method in ("fork", "spawn"):
        subprocess.run(
            [sys.executable, write("readers.py", READERS), store.path, method],
            check=True,
            timeout=120,
        )
