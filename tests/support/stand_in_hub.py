"""A Hub on loopback that serves the requests of huggingface_hub's upload and download calls.

The routes and fields follow the client's source: hf_api.py (create_repo, repo_info,
list_repo_tree), _commit_api.py (preupload, commit), repocard.py (validate-yaml) and
file_download.py (resolve and its headers). There is no LFS or Xet storage.
"""

import base64
import hashlib
import json
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit


def digest(data):
    return hashlib.sha1(data).hexdigest()


def commit_of(files):
    return digest(repr(sorted(files.items())).encode())


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *args):
        pass

    def reply(self, body, status=200, **headers):
        data = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        for name, value in {"Content_Length": len(data), **headers}.items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(data)

    def missing(self, code, **headers):
        if self.server.is_mirror:  # a mirror need not pass on the Hub's own headers
            return self.reply(b"", 404)
        self.reply({"error": code}, 404, X_Error_Code=code, **headers)

    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        path, hub = urlsplit(self.path).path, self.server
        if path == "/api/validate-yaml":
            return self.reply({})
        if self.headers["Authorization"] != "Bearer stand-in":
            return self.reply({"error": "Invalid credentials"}, 401)
        if path == "/api/repos/create":
            request = json.loads(body)
            repo = f"{request['organization']}/{request['name']}"
            status = 409 if repo in hub.repos else 200
            hub.repos.setdefault(repo, {".gitattributes": b""})
            hub.private.setdefault(
                repo, request.get("private") or request.get("visibility") == "private"
            )
            return self.reply({"url": f"{hub.url}/{repo}"}, status)
        repo, action = re.fullmatch(r"/api/models/(.+?/.+?)/(preupload|commit)/main", path).groups()
        if action == "preupload":
            modes = {"uploadMode": "regular", "shouldIgnore": False}
            return self.reply(
                {"files": [{"path": f["path"], **modes} for f in json.loads(body)["files"]]}
            )
        for line in map(json.loads, body.splitlines()):
            if line["key"] == "file":
                hub.repos[repo][line["value"]["path"]] = base64.b64decode(line["value"]["content"])
        commit = commit_of(hub.repos[repo])
        self.reply({"commitOid": commit, "commitUrl": f"{hub.url}/{repo}/commit/{commit}"})

    def do_GET(self):
        route = r"(?:/api/models)?/([^/]+/[^/]+)(?:/(resolve|tree|revision)/([^/]+)/?(.*))?"
        match = re.fullmatch(route, unquote(urlsplit(self.path).path))
        if not match or match[1] not in self.server.repos:
            return self.missing("RepoNotFound")
        repo, action, revision, name = match.groups()
        versions = {tag: files for (owner, tag), files in self.server.tags.items() if owner == repo}
        versions["main"] = self.server.repos[repo]
        versions |= {commit_of(files): files for files in versions.values()}
        if (files := versions.get(revision or "main")) is None:
            return self.missing("RevisionNotFound")
        commit = commit_of(files)
        if action == "resolve" and name in files:
            self.reply(files[name], ETag=f'"{digest(files[name])}"', X_Repo_Commit=commit)
        elif name:
            self.missing("EntryNotFound", X_Repo_Commit=commit)
        elif action == "tree":
            self.reply(
                [
                    {"type": "file", "path": n, "size": len(d), "oid": digest(d)}
                    for n, d in files.items()
                ]
            )
        else:
            self.reply({"id": repo, "sha": commit, "siblings": [{"rfilename": n} for n in files]})

    do_HEAD = do_GET


@contextmanager
def serve(is_mirror=False):
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as hub:
        hub.url, hub.repos, hub.private = f"http://127.0.0.1:{hub.server_port}", {}, {}
        hub.is_mirror = is_mirror
        hub.tags = {}  # the files at (repository, tag)
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        try:
            yield hub
        finally:
            hub.shutdown()
