"""A classifier's head, served as a chain of two layers from sentiment.yaml. The encoder runs here.

Pass sentences as arguments, or take the default.
"""

import shutil
import sys
import tempfile
from pathlib import Path

import torch
from huggingface_hub import hf_hub_download
from local_server import local_server
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from fuseline import Client

MODEL = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
SENTENCES = (
    "A warm, funny film that I would gladly see again.",
    "Dull, badly acted and far too long.",
    "It starts slowly, but the last act is worth the wait.",
)
TOLERANCE = 1e-4


@torch.inference_mode()
def main() -> int:
    sentences = sys.argv[1:] or list(SENTENCES)
    model = AutoModelForSequenceClassification.from_pretrained(MODEL)
    tokens = AutoTokenizer.from_pretrained(MODEL)(
        sentences, padding=True, truncation=True, return_tensors="pt"
    )
    features = model.distilbert(**tokens).last_hidden_state[:, 0]

    with tempfile.TemporaryDirectory() as folder:
        # A config's paths are relative to it, so it goes beside a link to the downloaded model.
        config = shutil.copy(Path(__file__).with_suffix(".yaml"), folder)
        Path(folder, "model").symlink_to(Path(hf_hub_download(MODEL, "model.safetensors")).parent)
        with local_server("--config", config) as server, Client(server.grpc) as client:
            logits = client.dense(["pre_classifier", "classifier"], features)

    for sentence, chances in zip(sentences, logits.softmax(-1), strict=True):
        print(f"{model.config.id2label[int(chances.argmax())]} {chances.max():.3f}  {sentence}")

    difference = float((logits - model(**tokens).logits).abs().max())
    print(f"\nLargest difference from transformers in a logit: {difference:.1e}")
    return 0 if difference <= TOLERANCE else 1


if __name__ == "__main__":
    sys.exit(main())
