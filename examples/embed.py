"""Embed sentences with all-MiniLM-L6-v2 on the GPU, and print how alike they are.

    pip install huggingface_hub tokenizers
    python examples/embed.py ["a sentence" "another" ...]

The first run downloads the model (90 MB).
"""

import argparse
import sys
from typing import Any

import numpy as np
from numpy.typing import NDArray

import vkinfer

try:
    from huggingface_hub import hf_hub_download
    from tokenizers import Tokenizer
except ImportError as error:
    sys.exit(f"This example needs {error.name}: pip install huggingface_hub tokenizers")

REPOSITORY = "Xenova/all-MiniLM-L6-v2"
SENTENCES = [
    "A cat is sleeping on the sofa.",
    "The kitten naps on the couch.",
    "Interest rates rose again this quarter.",
    "The central bank made borrowing more expensive.",
]


def tokenize(tokenizer_file: str, sentences: list[str]) -> dict[str, NDArray[np.int64]]:
    tokenizer: Any = Tokenizer.from_file(tokenizer_file)
    if hasattr(tokenizer, "compile"):  # tokenizers 1.0 and later
        tokenizer = tokenizer.compile()
    encodings = [tokenizer.encode(sentence) for sentence in sentences]
    ids = np.array([encoding.ids for encoding in encodings], np.int64)
    mask = np.array([encoding.attention_mask for encoding in encodings], np.int64)
    # The tokenizer pads or cuts every sentence to 128 tokens. Columns that are all padding need not be computed.
    used = mask.any(axis=0)
    ids, mask = ids[:, used], mask[:, used]
    return {"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(ids)}


def embed(session: vkinfer.InferenceSession, feeds: dict[str, NDArray[np.int64]]) -> NDArray[np.float32]:
    """One unit vector for each sentence: the mean of its tokens' states."""
    (states,) = session.run(None, feeds)
    sums = np.sum(states, axis=1, where=feeds["attention_mask"][..., None] == 1)
    return np.asarray(sums / np.linalg.norm(sums, axis=1, keepdims=True))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("sentences", nargs="*", default=SENTENCES)
    sentences = parser.parse_args().sentences
    try:
        model, vocabulary = (hf_hub_download(REPOSITORY, name) for name in ("onnx/model.onnx", "tokenizer.json"))
    except OSError as error:
        sys.exit(f"Cannot download {REPOSITORY}: {error}")
    try:
        session = vkinfer.InferenceSession(model)
        embeddings = embed(session, tokenize(vocabulary, sentences))
    except vkinfer.Error as error:
        sys.exit(f"vkinfer: {error}")

    print(f"Device: {session.device.name}\n\nCosine similarity")
    print("   " + "".join(f"{number:6}" for number in range(1, len(sentences) + 1)))
    for number, (sentence, row) in enumerate(zip(sentences, embeddings @ embeddings.T, strict=True), start=1):
        print(f"{number:3}" + "".join(f"{value:6.2f}" for value in row) + f"  {sentence}")


if __name__ == "__main__":
    main()
