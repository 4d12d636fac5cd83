"""Exact semantic search: serve a table of embeddings, and rank all of it for each query.

The texts are the summaries of Python's own library functions. Pass queries as arguments, or take the default.
"""

import importlib
import inspect
import sys

import torch
from local_server import local_server
from transformers import AutoModel, AutoTokenizer

from fuseline import Client

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
MODULES = ("base64", "calendar", "heapq", "math", "os", "random", "re", "shutil", "statistics", "tempfile")
QUERIES = (
    "remove a folder with everything in it",
    "the middle value of some data",
    "put a list in random order",
)


def summaries() -> dict[str, str]:
    """The first line of each public function's docstring, with the function's name."""
    return {
        text.partition("\n")[0]: f"{module}.{name}"
        for module in MODULES
        for name, function in inspect.getmembers(importlib.import_module(module), inspect.isroutine)
        if not name.startswith("_") and (text := inspect.getdoc(function))
    }


@torch.inference_mode()
def embed(texts: list[str]) -> torch.Tensor:
    """The model's recipe: the mean over a text's tokens, scaled to length 1."""
    tokens = AutoTokenizer.from_pretrained(MODEL)(texts, padding=True, truncation=True, return_tensors="pt")
    states = AutoModel.from_pretrained(MODEL)(**tokens).last_hidden_state
    return torch.nn.functional.normalize((states * tokens["attention_mask"][..., None]).sum(1))


def main() -> int:
    queries, functions = sys.argv[1:] or list(QUERIES), summaries()
    texts = list(functions)
    table, questions = embed([*texts, *queries]).split([len(texts), len(queries)])

    with local_server() as server, Client(server.grpc) as client:
        client.put_layer("summaries", table)
        cosines, rows = client.top_k("summaries", questions, k=10)

    for query, scores, hits in zip(queries, cosines, rows, strict=True):
        print(query)
        for score, hit in zip(scores[:3], hits, strict=False):
            print(f"  {score:.3f}  {functions[texts[hit]]}: {texts[hit]}")

    exact = (questions.double() @ table.double().T).topk(10)
    same = torch.equal(rows, exact.indices)
    print(f"\nThe top 10 of {len(texts)} texts {'are' if same else 'are NOT'} those of a float64 scan.")
    print(f"Largest difference in a cosine: {(cosines - exact.values).abs().max():.1e}")
    return 0 if same else 1


if __name__ == "__main__":
    sys.exit(main())
