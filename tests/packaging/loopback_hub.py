"""As much of the Hub's HTTP interface as huggingface_hub and kernels use.

It has one repository, of the type `kernel`, whose owner is not a trusted publisher.
"""

import base64
import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import accumulate
from urllib.parse import parse_qs, unquote, urlencode, urlsplit

REPO = "org/fused-optim"
WRITER, READER = "token-that-writes", "token-that-reads"
# Entries of a tree in one reply, and the same if `expand` is asked for.
PAGE, EXPANDED_PAGE = 1000, 50

ROUTES = {
    (None, "resolve"): ("GET", "HEAD"),
    **{("/api", action): ("GET",) for action in ("refs", "revision", "tree")},
    **{("/api", action): ("POST",) for action in ("branch", "preupload", "commit")},
}


class Hub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.branches, self.commits, self.large_files, self.requests = {}, {}, {}, []
        self.before_upload = lambda: None
        self.outage = None  # a status to answer everything with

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
        if hub.outage:
            return self.reply({"error": "unavailable"}, hub.outage)
        if self.command == "POST" and token != WRITER:
            return self.reply({"error": "refused"}, 403 if token == READER else 401)
        if url.path == "/api/repos/create":
            return self.create(hub)
        if url.path == "/api/validate-yaml":
            return self.validate_card()
        if url.path == "/api/organizations/org/overview":
            return self.reply({"name": "org", "trustedKernelPublisher": False})
        if self.command == "PUT" and url.path == f"/large/{hashlib.sha256(self.body).hexdigest()}":
            hub.large_files[url.path.removeprefix("/large/")] = self.body
            return self.reply(b"")
        if url.path == f"/kernels/{REPO}.git/info/lfs/objects/batch":
            return self.batch()
        match = re.fullmatch(rf"(/api)?/kernels/{REPO}/(\w+)/?([^/]*)/?(.*)", url.path)
        if not (match and hub.branches):
            return self.reply({}, 404, X_Error_Code="RepoNotFound")
        action, revision, path = map(unquote, match.groups()[1:])
        if self.command not in ROUTES.get((match[1], action), ()):
            return self.reply({}, 404)
        if action not in ("refs", "branch") and revision not in {*hub.branches, *hub.commits}:
            return self.reply({}, 404, X_Error_Code="RevisionNotFound")
        getattr(self, action)(hub, revision, path)

    do_GET = do_HEAD = do_POST = do_PUT = route

    def create(self, hub):
        asked = json.loads(self.body)
        if (asked.get("type"), f"{asked['organization']}/{asked['name']}") != ("kernel", REPO):
            return self.reply({"error": "refused"}, 403)
        status = 409 if hub.branches else 200
        if not hub.branches:
            hub.commit("main", {})
        self.reply({"url": f"{hub.url}/kernels/{REPO}"}, status)

    def validate_card(self):
        """The Hub knows licences by their identifiers in lower case."""
        licence = re.search(r"^license: (.*)", json.loads(self.body)["content"], re.MULTILINE)
        if licence and licence[1] != "apache-2.0":
            return self.reply({"errors": [{"message": "unknown license"}]}, 400)
        self.reply({})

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
        self.reply({"id": REPO, "sha": sha, "siblings": siblings})

    def asks_for(self, option):
        return self.query.get(option, [""])[0].lower() == "true"

    def tree(self, hub, revision, folder):
        prefix, entries = folder and f"{folder}/", {}
        depth = None if self.asks_for("recursive") else 1
        for name, content in sorted(hub.files(revision).items()):
            parts = name.removeprefix(prefix).split("/") if name.startswith(prefix) else []
            for path in list(accumulate(parts, "{}/{}".format))[:depth]:
                kind, oid = "file" if prefix + path == name else "directory", hashlib.sha1(content)
                entry = dict(type=kind, path=prefix + path, size=len(content), oid=oid.hexdigest())
                entries[path] = entry
        if folder and not entries:
            return self.reply({}, 404, X_Error_Code="EntryNotFound")
        self.reply_with_page(list(entries.values()))

    def reply_with_page(self, entries):
        start = int(self.query.get("cursor", [0])[0])
        end = start + (EXPANDED_PAGE if self.asks_for("expand") else PAGE)
        query = urlencode({**self.query, "cursor": end}, doseq=True)
        link = f'<{self.server.url}{urlsplit(self.path).path}?{query}>; rel="next"'
        self.reply(entries[start:end], **({"Link": link} if end < len(entries) else {}))

    def resolve(self, hub, revision, path):
        content, sha = hub.files(revision).get(path), hub.branches.get(revision, revision)
        if content is None:
            return self.reply({}, 404, X_Error_Code="EntryNotFound", X_Repo_Commit=sha)
        self.reply(content, X_Repo_Commit=sha, ETag=f'"{hashlib.sha1(content).hexdigest()}"')

    def preupload(self, hub, *_):
        hub.before_upload()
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
            if kind == "header" and value.get("parentCommit") not in (None, hub.branches[branch]):
                return self.reply({"error": "A commit has happened since"}, 412)
            if kind == "file":
                files[value["path"]] = base64.b64decode(value["content"])
            elif kind == "lfsFile":
                files[value["path"]] = hub.large_files[value["oid"]]
            elif kind == "deletedFile":
                del files[value["path"]]
        sha = hub.commit(branch, files)
        self.reply({"commitUrl": f"{hub.url}/kernels/{REPO}/commit/{sha}", "commitOid": sha})
