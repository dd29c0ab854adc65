"""An engine inside each Ray Serve replica, for when one scheduler is not enough.

Serve spreads requests over replicas and machines, and each replica batches its own. On your own
cluster, deploy `app`. Run as a program, this starts a private cluster on this machine.
"""

import asyncio
import os

import numpy as np

import greenroom as gr

CONFIG = gr.ModelConfig(
    max_batch_size=32,
    inputs=[gr.Input("x", "FP32", [4])],
    dynamic_batching=gr.DynamicBatching(max_queue_delay=0.05),
)


def normalize(batch):
    return {
        "y": batch["x"] / np.linalg.norm(batch["x"], axis=1, keepdims=True),
        "batch_size": np.full((batch.size, 1), batch.size),
    }


class Replica:
    # Serve awaits these two on the loop that handles the replica's requests.
    async def __init__(self):
        self.engine = gr.Engine()
        await self.engine.start()
        self.model = await self.engine.load("normalize", normalize, CONFIG)

    async def __del__(self):
        await self.engine.aclose()

    async def __call__(self, vector):
        response = await self.model.infer({"x": np.array([vector], np.float32)})
        return response["y"][0].tolist(), response["batch_size"].item(), os.getpid()


def app(arguments=None):
    from ray import serve

    # Serve's default of 5 requests at a time in a replica would leave nothing to batch.
    return serve.deployment(Replica, num_replicas=2, max_ongoing_requests=256).bind()


async def main():
    from ray import serve

    serve.start(proxy_location="Disabled", logging_config={"log_level": "ERROR"})
    quiet = {"log_level": "ERROR", "enable_access_log": False}
    handle = serve.run(app(), route_prefix=None, logging_config=quiet)
    answers = await asyncio.gather(*(handle.remote([0, 3 * n, 0, 4 * n]) for n in range(1, 201)))
    vectors, sizes, replicas = zip(*answers)
    assert np.allclose(vectors, [0, 0.6, 0, 0.8])
    print(f"{len(answers)} answers from {len(set(replicas))} of the 2 replicas")
    print(f"The largest batch had {max(sizes)} rows")


if __name__ == "__main__":
    import local_ray

    local_ray.seal()
    with local_ray.cluster(num_cpus=2):
        asyncio.run(main())
