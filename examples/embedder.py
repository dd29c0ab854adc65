"""The model that both service examples use. Needs the `demo` extra."""

import os

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")

import numpy as np
import onnxruntime
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

import greenroom as gr

MODEL = "Xenova/all-MiniLM-L6-v2"


class Embedder:
    def __init__(self) -> None:
        self._session = onnxruntime.InferenceSession(hf_hub_download(MODEL, "onnx/model.onnx"))
        self._tokenizer = Tokenizer.from_file(hf_hub_download(MODEL, "tokenizer.json"))
        self._tokenizer.enable_padding()
        self._tokenizer.enable_truncation(256)

    # `cost` groups texts of like length, so that little of a batch is padding.
    @gr.batched(max_batch_size=32, cost=len, max_padding=0.2, max_pending_requests=1000)
    def embed(self, texts: list[str]) -> list[np.ndarray]:
        encoded = self._tokenizer.encode_batch(texts)
        ids = np.array([text.ids for text in encoded])
        mask = np.array([text.attention_mask for text in encoded])
        inputs = {"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(ids)}
        sums = (self._session.run(None, inputs)[0] * mask[..., None]).sum(axis=1)
        return [row / np.linalg.norm(row) for row in sums]
