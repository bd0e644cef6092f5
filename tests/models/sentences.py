"""Text for all-MiniLM-L6-v2, and the steps before and after the model."""

import numpy as np
from tokenizers import Tokenizer

from tests.models.downloads import fetch

CAT = "A cat is sleeping on the sofa."
KITTEN = "The kitten naps on the couch all afternoon, curled up in the sun."
RATES = "Interest rates rose again."
PARAGRAPH = (
    "The lighthouse keeper climbed the one hundred and twelve steps each evening, trimmed the wick, polished the "
    "great lens, and wrote the weather in a ledger that nobody on the mainland had asked to see since 1911. In "
    "winter the supply boat often failed to come, and he lived for weeks on salted herring, oatmeal and tea."
)


def tokenize(sentences):
    """The model's feeds, padded to the longest sentence."""
    tokenizer = Tokenizer.from_file(str(fetch("minilm_tokenizer.json")))
    if hasattr(tokenizer, "compile"):  # tokenizers 1.0 and later
        tokenizer = tokenizer.compile()
    rows = []
    for sentence in sentences:
        encoding = tokenizer.encode(sentence)  # padded to 128 tokens by the tokenizer's own settings
        rows.append(encoding.ids[: sum(encoding.attention_mask)])
    ids = np.zeros((len(rows), max(map(len, rows))), np.int64)
    mask = np.zeros_like(ids)
    for index, row in enumerate(rows):
        ids[index, : len(row)] = row
        mask[index, : len(row)] = 1
    return {"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(ids)}


def pool(states, feeds):
    """One unit vector a sentence: the mean of its tokens' states."""
    sums = (states * feeds["attention_mask"][..., None]).sum(axis=1)
    return sums / np.linalg.norm(sums, axis=1, keepdims=True)
