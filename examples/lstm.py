"""200 audio streams share one LSTM, and each gets what it would get alone.

The LSTM's hidden and cell states are implicit state: the engine keeps each stream's, and gathers
them into every batch. The weights are random, since only the bookkeeping is on show. Needs the
`torch` extra.
"""

import asyncio
import random

import torch

import greenroom as gr

STREAMS, FRAMES, FEATURES, HIDDEN = 200, 10, 40, 64


class Listener(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = torch.nn.LSTM(FEATURES, HIDDEN, batch_first=True)
        self.speech = torch.nn.Linear(HIDDEN, 1)

    def forward(self, frames, hidden, cell):
        states, (hidden, cell) = self.lstm(frames, (hidden[None], cell[None]))
        scores = self.speech(states).sigmoid()[..., 0]
        return {"speech": scores, "next_hidden": hidden[0], "next_cell": cell[0]}


CONFIG = gr.ModelConfig(
    max_batch_size=64,
    inputs=[gr.Input("frames", "FP32", [FRAMES, FEATURES])],
    outputs=[gr.Output("speech", "FP32", [FRAMES])],
    sequence_batching=gr.SequenceBatching(
        state=[gr.State(name, f"next_{name}", "FP32", [HIDDEN]) for name in ("hidden", "cell")]
    ),
    instance_group=[gr.InstanceGroup(count=2)],
)


async def listen(model, audio):
    scores = []
    async with model.sequence() as stream:
        for chunk in audio.split(FRAMES, dim=1):
            await asyncio.sleep(random.uniform(0, 0.005))
            scores.append((await stream.infer({"frames": chunk}))["speech"])
    return torch.cat(scores, dim=1)


async def main():
    torch.manual_seed(0)
    listener = Listener()
    audios = [torch.randn(1, FRAMES * (3 + n % 18), FEATURES) for n in range(STREAMS)]
    async with gr.Engine() as engine:
        model = await engine.load("listener", gr.TorchModel(listener), CONFIG)
        together = await asyncio.gather(*(listen(model, audio) for audio in audios))
        stats = engine.stats().models["listener"]
    silence = torch.zeros(1, HIDDEN)
    for audio, scores in zip(audios, together):
        torch.testing.assert_close(scores, listener(audio, silence, silence)["speech"])
    print(f"All {len(together)} streams equal the same stream run alone, in one piece.")
    print(f"{stats.rows} steps ran in {stats.batches} batches.")


if __name__ == "__main__":
    asyncio.run(main())
