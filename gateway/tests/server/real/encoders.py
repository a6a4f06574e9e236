"""Writes encoders.json: what sentence-transformers makes of a few texts, and the start of each embedding."""

import json
from pathlib import Path

from sentence_transformers import CrossEncoder, SentenceTransformer

QUERY = "When does the night train leave?"
TEXTS = ["The sleeper departs at 23:15.", "Trains run on rails.", "Grüße aus 東京 🚂", "A long night. " * 200]

vectors = SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2").encode(TEXTS)
logits = CrossEncoder("cross-encoder/ms-marco-MiniLM-L6-v2").predict([(QUERY, text) for text in TEXTS])
numbers = {
    "starts": [[round(value, 5) for value in vector[:8].tolist()] for vector in vectors],
    "logits": [round(logit, 4) for logit in logits.tolist()],
}
Path(__file__).with_suffix(".json").write_text(json.dumps(numbers) + "\n")
