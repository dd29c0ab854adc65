"""An engine inside a FastAPI service. Needs fastapi, and the `demo` and `http` extras.

uvicorn --app-dir examples fastapi_service:app
curl localhost:8000/embed --json '{"text": "Five minutes, please"}'
"""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from embedder import Embedder
from fastapi import FastAPI, Request
from fastapi.responses import JSONResponse
from pydantic import BaseModel, Field

import greenroom as gr

engine = gr.Engine()


@asynccontextmanager
async def lifespan(app: FastAPI) -> AsyncIterator[None]:
    embedder = await asyncio.to_thread(Embedder)
    async with engine:  # Leaving it lets the requests in hand finish.
        app.state.embed = await engine.load("minilm", embedder.embed)
        yield


app = FastAPI(lifespan=lifespan)
app.mount("/inference", gr.inference_app(engine))
app.mount("/dashboard", gr.dashboard_app(engine))


@app.exception_handler(gr.Error)
async def refuse(request: Request, error: gr.Error) -> JSONResponse:
    # A ModelError repeats the model's own words, which are not for clients.
    message = "The model failed." if isinstance(error, gr.ModelError) else str(error)
    return JSONResponse({"error": message}, error.status_code)


class Question(BaseModel):
    text: str = Field(min_length=1, max_length=10_000)


@app.post("/embed")
async def embed(question: Question) -> list[float]:
    vector = await app.state.embed.with_options(queue_timeout=5)(question.text)
    return vector.tolist()
