"""Continuous batching for language models.

A request goes through these modules in turn:

- `processor` checks it and builds its `GenerationState` (`state`), with the help of `prompts`,
  `chat`, `sampling`, `adapters` and `logits_rules`. For long sound, `speech` gives it one for each
  window.
- `scheduler`, the actor, admits it and gives it to `policy`.
- `policy` chooses each step's tokens (`step`) and takes blocks for them from `kv_cache`.
- `collector` and `buffers` turn that into a `StepInput`, on the model's thread.
- The model runs and samples. `speculation.verification` advances it, and `output` makes text.
- `collector` builds the caller's `Completion`, which `scheduler` passes on.

`spec` is what all this needs to know of a model, and `limits` the sizes that it runs with. Nothing
here imports PyTorch. `LanguageModel.execute` in `greenroom.backends.llm.model` is the other half.
"""
