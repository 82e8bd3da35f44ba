"""A loopback stand-in for the Hugging Face hub, serving folders as repositories."""

import hashlib
import json
import re
import shutil
from http.server import BaseHTTPRequestHandler
from urllib.parse import unquote, urlsplit

MAIN = "1" * 40


def hub_handler(repositories, downloads, gated=(), broken=()):
    """`repositories` maps ids to folders. The names of the files that are downloaded are added to `downloads`.

    A gated repository lists its files but gives none, and a broken one hangs up halfway through its weights.
    """

    class Hub(BaseHTTPRequestHandler):
        def do_GET(self):
            match = re.fullmatch(
                r"(?:/api/models)?/([^/]+/[^/]+)/(\w+)/([^/]+)/?(.*)", unquote(urlsplit(self.path).path)
            )
            if not match or match[1] not in repositories:
                return self.reply(401, b"{}", {"X-Error-Code": "RepoNotFound"})
            repository, verb, revision, name = match.groups()
            folder, commit = repositories[repository], MAIN if revision == "main" else revision
            files = {path.relative_to(folder).as_posix(): path for path in folder.rglob("*") if path.is_file()}
            tags = {name: hashlib.sha1(f"{repository}/{name}".encode()).hexdigest() for name in files}
            if verb == "revision":
                info = {"id": repository, "sha": commit, "siblings": [{"rfilename": name} for name in files]}
                return self.reply(200, json.dumps(info).encode())
            if verb == "tree":
                tree = [
                    {"type": "file", "path": n, "size": path.stat().st_size, "oid": tags[n]}
                    for n, path in files.items()
                ]
                return self.reply(200, json.dumps(tree).encode())
            if name not in files:
                return self.reply(404, b"", {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit})
            if repository in gated:
                return self.reply(401, b"", {"X-Error-Code": "GatedRepo"})
            self.reply(
                200, b"", {"X-Repo-Commit": commit, "ETag": tags[name], "Content-Length": files[name].stat().st_size}
            )
            if self.command == "GET":
                if repository in broken and name.endswith(".safetensors"):
                    return self.wfile.write(files[name].read_bytes()[:1000])
                downloads.append(name)
                with files[name].open("rb") as file:
                    shutil.copyfileobj(file, self.wfile)
            return None

        do_HEAD = do_GET

        def reply(self, status, body, headers=None):
            self.send_response(status)
            for name, value in ({"Content-Length": len(body)} | (headers or {})).items():
                self.send_header(name, str(value))
            self.end_headers()
            if self.command == "GET":
                self.wfile.write(body)

        def log_message(self, *arguments):
            pass

    return Hub
