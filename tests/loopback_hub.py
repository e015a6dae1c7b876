"""As much of the Hub's HTTP interface as huggingface_hub and kernels use, for one repository."""

import base64
import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit

WRITER, READER = "token-that-writes", "token-that-reads"


class Hub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.branches, self.commits, self.large_files, self.requests = {}, {}, {}, []

    def start(self):
        threading.Thread(target=self.serve_forever, daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def commit(self, branch, files):
        sha = hashlib.sha1(str(len(self.commits)).encode()).hexdigest()
        self.commits[sha], self.branches[branch] = files, sha
        return sha

    def files(self, revision):
        return self.commits[self.branches.get(revision, revision)]


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def reply(self, body, status=200, **headers):
        body = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        for name, value in {"Content_Length": len(body), **headers}.items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def route(self):
        hub, url = self.server, urlsplit(self.path)
        hub.requests.append(f"{self.command} {url.path}")
        self.query = parse_qs(url.query)
        self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        token = self.headers.get("Authorization", "").removeprefix("Bearer ")
        if self.command == "POST" and token != WRITER:
            return self.reply({"error": "refused"}, 403 if token == READER else 401)
        if url.path == "/api/repos/create":
            if not hub.branches:
                hub.commit("main", {})
            return self.reply({"url": f"{hub.url}/kernels/org/fused-optim"})
        if url.path == "/api/validate-yaml":
            return self.reply({})
        if url.path.startswith("/large/"):
            hub.large_files[url.path.removeprefix("/large/")] = self.body
            return self.reply(b"")
        if url.path.endswith(".git/info/lfs/objects/batch"):
            return self.batch()
        # kernels 0.12 asks for a model.
        pattern = r"(?:/api)?(?:/kernels|/models)?/org/fused-optim/(\w+)/?([^/]*)/?(.*)"
        match = re.fullmatch(pattern, url.path)
        if not (match and hub.branches):
            return self.reply({}, 404, X_Error_Code="RepoNotFound")
        action, revision, path = map(unquote, match.groups())
        if action not in ("refs", "branch") and revision not in {*hub.branches, *hub.commits}:
            return self.reply({}, 404, X_Error_Code="RevisionNotFound")
        getattr(self, action)(hub, revision, path)

    do_GET = do_HEAD = do_POST = do_PUT = route

    def refs(self, hub, *_):
        branches = [
            {"name": name, "ref": f"refs/heads/{name}", "targetCommit": sha}
            for name, sha in hub.branches.items()
        ]
        self.reply({"branches": branches, "tags": [], "converts": []})

    def branch(self, hub, name, _):
        exists = name in hub.branches
        hub.branches.setdefault(name, hub.branches["main"])
        self.reply({}, 409 if exists else 200)

    def revision(self, hub, revision, _):
        siblings = [{"rfilename": name} for name in hub.files(revision)]
        sha = hub.branches.get(revision, revision)
        self.reply({"id": "org/fused-optim", "sha": sha, "siblings": siblings})

    def tree(self, hub, revision, folder):
        prefix, entries = folder and f"{folder}/", {}
        recursive = self.query.get("recursive", [""])[0].lower() == "true"
        for name, content in hub.files(revision).items():
            if name.startswith(prefix):
                path = name if recursive else prefix + name.removeprefix(prefix).split("/")[0]
                kind, oid = "file" if path == name else "directory", hashlib.sha1(content)
                entries[path] = dict(type=kind, path=path, size=len(content), oid=oid.hexdigest())
        self.reply(list(entries.values()))

    def resolve(self, hub, revision, path):
        content, sha = hub.files(revision).get(path), hub.branches.get(revision, revision)
        if content is None:
            return self.reply({}, 404, X_Error_Code="EntryNotFound", X_Repo_Commit=sha)
        self.reply(content, X_Repo_Commit=sha, ETag=f'"{hashlib.sha1(content).hexdigest()}"')

    def preupload(self, *_):
        paths = [file["path"] for file in json.loads(self.body)["files"]]
        modes = {path: "lfs" if path.endswith(".so") else "regular" for path in paths}
        files = [dict(path=p, uploadMode=mode, shouldIgnore=False) for p, mode in modes.items()]
        self.reply({"files": files})

    def batch(self):
        objects = json.loads(self.body)["objects"]
        for entry in objects:
            entry["actions"] = {"upload": {"href": f"{self.server.url}/large/{entry['oid']}"}}
        self.reply({"transfer": "basic", "objects": objects})

    def commit(self, hub, branch, _):
        files = dict(hub.files(branch))
        for line in map(json.loads, self.body.splitlines()):
            kind, value = line["key"], line["value"]
            if kind == "file":
                files[value["path"]] = base64.b64decode(value["content"])
            elif kind == "lfsFile":
                files[value["path"]] = hub.large_files[value["oid"]]
            elif kind == "deletedFile":
                del files[value["path"]]
        sha = hub.commit(branch, files)
        self.reply(
            {"commitUrl": f"{hub.url}/kernels/org/fused-optim/commit/{sha}", "commitOid": sha}
        )
