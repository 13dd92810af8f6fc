"""A Hugging Face hub on loopback that serves a folder, takes uploads and can misbehave.

<root>/models/<owner>/<name>/<files>      <root>/datasets/<owner>/<name>/<files>

with MockHub(root) as hub:
    hub.patch(monkeypatch)  # for this process and its children
    hub.corrupt("model.safetensors", times=1)
    ...
    assert hub.gets("model.safetensors") == 2
"""

import base64
import hashlib
import json
import math
import os
import re
import threading
from contextlib import suppress
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote, urlsplit

COMMIT = "0123456789abcdef0123456789abcdef01234567"
# The hub names these by their SHA-256, and the rest by git's SHA-1.
LARGE = (".safetensors", ".bin", ".parquet")
FILE = re.compile(r"/(?P<kind>datasets/)?(?P<repo>.+?)/resolve/(?P<revision>[^/]+)/(?P<name>.+)")
API = re.compile(
    r"/api/(?P<kind>models|datasets)/(?P<repo>.+?)(/(?P<what>revision|tree)/(?P<revision>[^/]+).*)?"
)
UPLOAD = re.compile(r"/api/models/(?P<repo>[\w-]+/[\w-]+)/(?P<what>preupload|commit)/main")


@dataclass
class Fault:
    times: float = math.inf
    seconds: float = 0
    status: int = 200
    corrupt: bool = False


class MockHub:
    def __init__(self, root, xet=False):
        """With `xet`, large files are announced as on the real hub, and need `stub_xet`."""
        self.xet, self.revisions = xet, {}  # a revision's name: (its commit, its folder)
        self.root = Path(root)
        self.requests = []  # (method, path), in order of arrival
        self.stalled = threading.Event()  # set once a slowed download is half sent
        self._faults = {}
        self._lock = threading.Lock()
        self._closing = threading.Event()
        self._server = ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
        self._server.hub = self
        self.url = f"http://127.0.0.1:{self._server.server_port}"

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self._closing.set()
        self._server.shutdown()
        self._server.server_close()

    @property
    def environment(self):
        """The variables that point a new process at this hub."""
        return {
            "HF_ENDPOINT": self.url,
            "HF_TOKEN_PATH": str(self.root / "no-token"),
            "NO_PROXY": "127.0.0.1",
            "no_proxy": "127.0.0.1",
        }

    def patch(self, monkeypatch):
        """Point this process, whose client has read the environment, and its children here."""
        from huggingface_hub import constants, hf_api

        for name in [name for name in os.environ if name.startswith(("HF_HUB_", "HF_TOKEN"))]:
            monkeypatch.delenv(name)  # users have the client's defaults
        for name, value in self.environment.items():
            monkeypatch.setenv(name, value)
        monkeypatch.setattr(constants, "ENDPOINT", self.url)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_XET", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        template = self.url + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(hf_api.api, "endpoint", self.url)

    def gets(self, name=""):
        """How often files whose path ends in `name` were downloaded."""
        return sum(
            method == "GET" and "/resolve/" in path and path.endswith(name)
            for method, path in self.requests
        )

    def slow(self, name, seconds, times=math.inf):
        """Half-way through such a file, send only a byte a second for so long."""
        self._faults[name] = Fault(times, seconds=seconds)

    def fail(self, name, status=403, times=math.inf):
        """Refuse their download. The client retries a 5xx for about 20 s, and a 4xx never."""
        self._faults[name] = Fault(times, status=status)

    def corrupt(self, name, times=math.inf):
        """Send wrong bytes of the right length."""
        self._faults[name] = Fault(times, corrupt=True)

    def mend(self):
        self._faults.clear()

    def _next_fault(self, path):
        with self._lock:
            for name, fault in self._faults.items():
                if path.endswith(name) and fault.times > 0:
                    fault.times -= 1
                    return fault
        return Fault()


def _git_hash(content):
    return hashlib.sha1(b"blob %d\0" % len(content) + content).hexdigest()


def _etag(file):
    content = file.read_bytes()
    return hashlib.sha256(content).hexdigest() if file.suffix in LARGE else _git_hash(content)


def _xet_hash(file):
    """Like the real one, it has 64 hex digits and is no SHA-256."""
    return hashlib.blake2s(file.read_bytes()).hexdigest()


def stub_xet(root):
    """Replace the one call that moves Xet's bytes, and return the files that it is asked for."""
    from huggingface_hub import file_download

    asked = []
    files = {_xet_hash(file): file for file in Path(root).rglob("*") if file.suffix in LARGE}

    def xet_get(*, incomplete_path, xet_file_data, **_):
        asked.append(files[xet_file_data.file_hash])
        incomplete_path.write_bytes(asked[-1].read_bytes())

    file_download.xet_get = xet_get
    return asked


def _tree_entry(folder, file, xet):
    entry = {
        "type": "file",
        "path": file.relative_to(folder).as_posix(),
        "size": file.stat().st_size,
    }
    large = (
        {"lfs": {"oid": _etag(file), "size": entry["size"], "pointerSize": 130}}
        if file.suffix in LARGE
        else {}
    )
    large |= {"xetHash": _xet_hash(file)} if xet and large else {}
    return entry | {"oid": _git_hash(file.read_bytes())} | large


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server.hub, unquote(urlsplit(self.path).path)
        hub.requests.append((self.command, path))
        route = API.fullmatch(path) or FILE.fullmatch(path)
        if not route or ".." in path:
            return self._send(404)
        folder = hub.root / (route["kind"] or "models") / route["repo"]
        if not folder.is_dir():
            return self._send(404, {"X-Error-Code": "RepoNotFound"})
        if route.re is API and (status := hub._next_fault("api").status) != 200:
            return self._send(status, {"X-Error-Code": "GatedRepo"} if status == 401 else {})
        commit = (
            route["revision"] if re.fullmatch("[0-9a-f]{40}", route["revision"] or "") else COMMIT
        )
        for name, other in hub.revisions.items():
            commit, folder = other if route["revision"] in (name, other[0]) else (commit, folder)
        if route.re is FILE:
            return self._file(
                folder / route["name"],
                commit,
                hub._next_fault(path) if self.command == "GET" else Fault(),
            )
        tree = [
            _tree_entry(folder, file, hub.xet)
            for file in sorted(folder.rglob("*"))
            if file.is_file()
        ]
        about = {
            "id": route["repo"],
            "sha": commit,
            "siblings": [{"rfilename": entry["path"]} for entry in tree],
        }
        body = json.dumps(tree if route["what"] == "tree" else about).encode()
        return self._send(200, {"Content-Type": "application/json"}, body)

    do_HEAD = do_GET

    def do_POST(self):
        """Create a repository or commit to it. Every file is sent inline, without LFS or Xet."""
        hub, path = self.server.hub, urlsplit(self.path).path
        hub.requests.append((self.command, path))
        lines = self.rfile.read(int(self.headers["Content-Length"])).splitlines()
        sent, route = [json.loads(line) for line in lines], UPLOAD.fullmatch(path)
        if path == "/api/validate-yaml":
            answer = {}
        elif path == "/api/repos/create":
            repo = f"{sent[0]['organization']}/{sent[0]['name']}"
            (hub.root / "models" / repo).mkdir(parents=True, exist_ok=True)
            answer = {"url": f"{hub.url}/{repo}"}
        elif not route or not (hub.root / "models" / route["repo"]).is_dir():
            return self._send(404, {"X-Error-Code": "RepoNotFound"})
        elif route["what"] == "preupload":
            mode = {"uploadMode": "regular", "shouldIgnore": False}
            answer = {"files": [{"path": file["path"], **mode} for file in sent[0]["files"]]}
        else:
            for file in (entry["value"] for entry in sent if entry["key"] == "file"):
                target = hub.root / "models" / route["repo"] / file["path"]
                target.parent.mkdir(parents=True, exist_ok=True)
                target.write_bytes(base64.b64decode(file["content"]))
            answer = {
                "commitUrl": f"{hub.url}/{route['repo']}/commit/{COMMIT}",
                "commitOid": COMMIT,
            }
        return self._send(200, {"Content-Type": "application/json"}, json.dumps(answer).encode())

    def _file(self, file, commit, fault):
        if not file.is_file():
            return self._send(404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit})
        if fault.status != 200:
            return self._send(fault.status)
        body = file.read_bytes()
        if fault.corrupt:
            body = body[:-1] + bytes([body[-1] ^ 0xFF])
        headers = {"ETag": f'"{_etag(file)}"', "X-Repo-Commit": commit}
        if self.server.hub.xet and file.suffix in LARGE:
            headers |= {
                "X-Xet-Hash": _xet_hash(file),
                "X-Xet-Refresh-Route": f"{self.server.hub.url}/xet-token",
            }
        return self._send(200, headers, body, fault.seconds)

    def _send(self, status, headers=None, body=b"", pause_s=0):
        with suppress(ConnectionError):  # tests kill their clients
            self.send_response(status)
            for name, value in {**(headers or {}), "Content-Length": len(body)}.items():
                self.send_header(name, str(value))
            self.end_headers()
            if self.command != "HEAD":
                self.wfile.write(body[: (half := len(body) // 2)])
                # The client gives up on a line that is silent for 10 s.
                for at in range(half, half + pause_s):
                    self.server.hub.stalled.set()
                    self.server.hub._closing.wait(1)
                    self.wfile.write(body[at : at + 1])
                self.wfile.write(body[half + pause_s :])

    def log_message(self, *_):
        pass
