"""`greenroom serve`, but with gRPC handlers that run no model: the most that grpc.aio can do."""

import sys

import grpc
from tritonclient.grpc.service_pb2 import ModelInferRequest, ModelStreamInferResponse

from greenroom.cli.main import main
from greenroom.server.kserve import service
from greenroom.server.kserve.grpc_routes import GrpcRoutes

REPLY = ModelStreamInferResponse(
    infer_response={
        "outputs": [{"name": "y", "datatype": "FP32", "shape": [1, 16]}],
        "raw_output_contents": [bytes(64)],
        "parameters": {"triton_final_response": {"bool_param": True}},
    }
)


async def infer(routes, data, context):
    REPLY.infer_response.id = ModelInferRequest.FromString(data).id
    return REPLY.infer_response.SerializeToString()


async def stream(routes, requests, context):
    while (data := await context.read()) is not grpc.aio.EOF:
        REPLY.infer_response.id = ModelInferRequest.FromString(data).id
        await context.write(REPLY.SerializeToString())


if __name__ == "__main__":
    assert GrpcRoutes._infer and GrpcRoutes._stream, "The handlers have been renamed."
    GrpcRoutes._infer, GrpcRoutes._stream = infer, stream
    service._EXTENSIONS.remove("statistics")  # Or perf_analyzer looks for the model's counts.
    sys.exit(main())
