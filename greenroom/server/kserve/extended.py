"""A call whose tensors are in shared memory, or whose outputs are to be classified."""

from collections.abc import AsyncGenerator
from contextlib import aclosing

from greenroom.server.frontend import LARGE_BYTES, LARGE_VALUES, Frontend
from greenroom.server.kserve.calls import InferCall, Outputs, TensorOptions
from greenroom.server.kserve.classification import classify, labels_of
from greenroom.server.kserve.models import ServedModel
from greenroom.server.kserve.shared_memory import regions_of
from greenroom.server.kserve.tensors import from_raw, is_slow_to_write, to_raw
from greenroom.server.limits import RequestPermit


class ExtendedModel(ServedModel):
    """Stands before the model for one such call, so that no other call pays for it."""

    def __init__(self, model: ServedModel, options: TensorOptions, frontend: Frontend) -> None:
        super().__init__(model.endpoint, None, model.limits)
        self._model = model
        self._options = options
        self._frontend = frontend
        self._regions = regions_of(frontend.engine)

    @property
    def decoupled(self) -> bool:
        return self._model.decoupled

    async def read_inputs(self, call: InferCall, permit: RequestPermit) -> None:
        """They count among the bytes that the request holds."""
        options, frontend = self._options, self._frontend
        if options.shared_inputs or options.shared_outputs:
            frontend.check_shared_memory()
        for part in options.shared_outputs.values():
            self._regions.locate(part)
        for name, (datatype, shape, part) in options.shared_inputs.items():
            self._regions.locate(part)
            permit.add(part.byte_size)
            large = datatype == "BYTES" and part.byte_size > LARGE_BYTES
            arguments = name, datatype, shape, self._regions.read(part), self.limits
            call.inputs[name] = await frontend.run(large, from_raw, *arguments)

    async def infer(self, call: InferCall) -> Outputs:
        return await self._delivered(await self._model.infer(call))

    async def stream(self, call: InferCall) -> AsyncGenerator[tuple[Outputs, bool], None]:
        async with aclosing(self._model.stream(call)) as responses:
            async for outputs, last in responses:
                yield await self._delivered(outputs), last

    async def _delivered(self, outputs: Outputs) -> Outputs:
        config, run = self._model.config, self._frontend.run
        for name, count in self._options.class_counts.items():
            if (array := outputs.get(name)) is not None:
                labels = labels_of(self._frontend.engine.registry, config, name)
                arguments = name, array, config.max_batch_size > 0, count, labels, self.limits
                outputs[name] = await run(array.size > LARGE_VALUES, classify, *arguments)
        for name, part in self._options.shared_outputs.items():
            if (array := outputs.get(name)) is not None:
                raw = await run(is_slow_to_write([array], as_json=False), to_raw, array)
                self._regions.write(name, part, raw)
                part.written = len(raw)
        return outputs
