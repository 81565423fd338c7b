"""Embed sentences with MiniLM, and find each one's nearest neighbour.

    pip install ".[text]"
    python examples/embed_sentences.py ["A sentence." "Another one." ...]

The model, 90 MB, is downloaded from Hugging Face on first use.
"""

import sys

import numpy as np

import flowrt

sentences = sys.argv[1:] or [
    "The cat is asleep on the windowsill.",
    "Interest rates rose again this quarter.",
    "How do I reset my password?",
    "A kitten naps in the sun.",
    "I cannot log in to my account.",
    "The central bank made borrowing more expensive.",
]
if len(sentences) < 2:
    sys.exit("give two sentences or more")

# This repository has only the model and its tokenizer, so these are the original's settings.
settings = {"pooling": "mean", "normalize": True, "max_length": 256}
embed = flowrt.pipeline("embed", "hf://Xenova/all-MiniLM-L6-v2", **settings)
vectors = embed(sentences)["embedding"]

similarity = vectors @ vectors.T
np.fill_diagonal(similarity, -np.inf)
for sentence, row in zip(sentences, similarity, strict=True):
    print(f"{sentence}\n    {row.max():.2f}  {sentences[row.argmax()]}")
