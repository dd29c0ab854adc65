"""Chat with a small language model in the terminal. Needs the `llm` extra.

Each turn sends the whole conversation, and the KV cache spares the model from reading it again.
"""

import argparse
import asyncio

import greenroom as gr


async def chat(model: str, temperature: float) -> None:
    sampling = gr.Sampling(max_new_tokens=256, temperature=temperature, top_p=0.9)
    messages: list[dict[str, str]] = []
    async with gr.Engine() as engine:
        llm = await engine.load("chat", gr.LLM(model))
        print("Type a message, or an empty line to leave.")
        while question := read_line():
            messages.append({"role": "user", "content": question})
            async with llm.stream(messages, sampling) as chunks:
                async for chunk in chunks:
                    print(chunk.text, end="", flush=True)
            messages.append({"role": "assistant", "content": chunk.beams[0].text})
            if usage := chunk.usage:
                print(f"\n[{usage.cached_tokens} of {usage.prompt_tokens} prompt tokens cached]")


def read_line() -> str:
    """It blocks the loop, which is harmless here: nothing runs between turns."""
    try:
        return input("> ").strip()
    except EOFError:
        return ""


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--temperature", type=float, default=0.6)
    arguments = parser.parse_args()
    asyncio.run(chat(arguments.model, arguments.temperature))
