"""The no-op model on LitServe, with as much of KServe as perf_analyzer needs.

python benchmarks/serving_litserve.py PORT MAX_BATCH_SIZE
"""

import sys

import litserve
import numpy as np

PATH = "/v2/models/noop"
METADATA = {"name": "x", "datatype": "FP32", "shape": [-1, 16]}
CONFIG = {"name": "x", "data_type": "TYPE_FP32", "dims": [16]}


class NoOp(litserve.LitAPI):
    def decode_request(self, request):
        (tensor,) = request["inputs"]
        return request.get("id", ""), np.array(tensor["data"], np.float32).reshape(tensor["shape"])

    def batch(self, inputs):
        return inputs

    def predict(self, batch):
        return batch

    def encode_response(self, output):
        request_id, y = output
        tensor = {"name": "y", "datatype": "FP32", "shape": y.shape, "data": y.ravel().tolist()}
        return {"id": request_id, "model_name": "noop", "model_version": "1", "outputs": [tensor]}


if __name__ == "__main__":
    # With no timeout at all, LitServe does not batch.
    rows = int(sys.argv[2])
    api = NoOp(max_batch_size=rows, batch_timeout=0.001 * (rows > 1), api_path=f"{PATH}/infer")
    server = litserve.LitServer(api, accelerator="cpu", healthcheck_path=f"{PATH}/ready")
    named = {"name": "noop", "platform": "litserve"}
    metadata = named | {"inputs": [METADATA], "outputs": [METADATA | {"name": "y"}]}
    config = named | {"max_batch_size": 32, "input": [CONFIG], "output": [CONFIG | {"name": "y"}]}
    server.app.get("/v2")(lambda: {"name": "litserve", "extensions": []})
    server.app.get(PATH)(lambda: metadata)
    server.app.get(f"{PATH}/config")(lambda: config)
    server.run("127.0.0.1", int(sys.argv[1]), log_level="warning", generate_client_file=False)
