"""A BERT with random weights, and a local stand-in for the hub that serves it."""

import hashlib
import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import torch


def save_tiny_bert(project, folder):
    """Make one for the project's words, tokenize with it, and return its weights."""
    from transformers import BertConfig, BertModel, BertTokenizer

    texts = (project.root / "data/documents/train.jsonl").read_text().splitlines()
    words = sorted({word for line in texts for word in json.loads(line)["text"].split()})
    vocabulary = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *words]
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2}
    torch.manual_seed(0)
    model = BertModel(
        BertConfig(
            vocab_size=len(vocabulary), num_hidden_layers=1, max_position_embeddings=48, **sizes
        )
    )
    model.save_pretrained(folder)
    BertTokenizer({word: n for n, word in enumerate(vocabulary)}).save_pretrained(folder)
    project.set("tokenize.encoder", str(folder))
    project.run_here("tags.tokenize")
    return model.state_dict()


class Hub(BaseHTTPRequestHandler):
    def do_HEAD(self):
        self.server.requests.append(self.path)
        revision, _, name = self.path.partition("/resolve/")[2].partition("/")
        commit = self.server.branches.get(revision, revision)
        known = commit in self.server.branches.values()
        found = known and (path := self.server.folder / name).is_file()
        data = path.read_bytes() if found else b"[]" if "/tree/" in self.path else b""
        self.send_response(200 if data else 404)
        headers = {"ETag": hashlib.sha1(data).hexdigest(), "Content-Length": len(data)}
        if name:
            headers |= {"X-Repo-Commit": commit} if known else {}
            headers |= (
                {} if data else {"X-Error-Code": "EntryNotFound" if known else "RevisionNotFound"}
            )
        for header, value in headers.items():
            self.send_header(header, value)
        self.end_headers()
        return data

    def do_GET(self):
        self.wfile.write(self.do_HEAD())

    def log_message(self, *_):
        pass


@contextmanager
def hub(folder, **branches):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.folder, server.branches, server.requests = folder, branches, []
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        yield server
        server.shutdown()
