"""Text encoders: the backend of `gr.Embedder`, `gr.Reranker` and `gr.Classifier`.

`checkpoint` reads what a checkpoint says about itself. A request is admitted as text by
`validator`, turned into tokens by `tokenizer` on the scheduler's tokenizer stage, and packed with
its neighbours by the dynamic batcher. `model` then runs the batch through one of two networks:
`native`, C kernels for the BERT family on a CPU, or `padded`, which is transformers' own. Either
gives one row for each text, and the layers of `head` finish it.
"""
