import numpy as np
import pytest
import torch

import greenroom as gr

X = gr.Input("x", "FP32", [-1])
PADDED = gr.Input("x", "FP32", [-1], pad_value=0)
DELAYING = gr.QueuePolicy(default_timeout=1, timeout_action="delay")


@pytest.mark.parametrize(
    "given", ["FP32", "fp32", "TYPE_FP32", "float32", np.float32, torch.float32]
)
def test_a_data_type_has_many_spellings(given):
    assert gr.Input("x", given, [-1]) == X


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: gr.Input("x", "FP31", [1]), "not a data type; use one of BOOL"),
        (lambda: gr.Input("x", "FP32", 3), "dims must be a list"),
        (lambda: gr.Input("x", "FP32", [-2]), "-1 or more"),
        (lambda: gr.Input("x", "FP32", [3], pad_value=0), "variable dimension"),
        (lambda: gr.Input("x", "UINT8", [-1], pad_value=-1), "not a value of type UINT8"),
        (lambda: gr.Input("x", "FP32", [4], reshape=[3]), "same number of elements"),
        (lambda: gr.ModelConfig(max_batch_size=-1), "max_batch_size must be"),
        (lambda: gr.ModelConfig(max_batch_size=True), "whole number"),
        (lambda: gr.ModelConfig(inputs=[X, X]), "more than one input"),
        (lambda: gr.ModelConfig(inputs=X), "list of gr.Input"),
        (lambda: gr.ModelConfig(inputs=[PADDED]), "needs max_batch_size"),
        (lambda: gr.ModelConfig(batch_output=[gr.BatchOutput("y", "x")]), "source_input"),
        (lambda: gr.ModelConfig(execution_timeout=0), "above 0, or None"),
        (
            lambda: gr.ModelConfig(
                max_batch_size=4, dynamic_batching=gr.DynamicBatching(preferred_batch_size=[8])
            ),
            "8 is above max_batch_size 4",
        ),
        (
            lambda: gr.ModelConfig(
                dynamic_batching=gr.DynamicBatching(), sequence_batching=gr.SequenceBatching()
            ),
            "not both",
        ),
        (lambda: gr.DynamicBatching(max_queue_delay=float("inf")), "number of seconds"),
        (lambda: gr.DynamicBatching(max_padding=10), "from 0 to 1"),
        (lambda: gr.DynamicBatching(latency_target=1, max_queue_delay=1), "leave out"),
        (lambda: gr.DynamicBatching(priority_aging=1), "needs priority_levels"),
        (lambda: gr.DynamicBatching(priority_levels=2, default_priority_level=3), "is 3, but"),
        (lambda: gr.DynamicBatching(priority_queue_policy={1: gr.QueuePolicy()}), "level 1"),
        (lambda: gr.DynamicBatching(preserve_ordering=True, priority_levels=2), "priority"),
        (
            lambda: gr.DynamicBatching(preserve_ordering=True, default_queue_policy=DELAYING),
            "DELAY",
        ),
        (lambda: gr.InstanceGroup(device="gpu"), "'cuda:N'"),
        (lambda: gr.LLM("m", device="gpu"), "^LLM: device must"),
        (lambda: gr.RateLimiter(resources={"a": 1.5}), "whole count"),
        (lambda: gr.Control("START", "START", "INT64"), "INT32, FP32, BOOL"),
        (lambda: gr.Control("START", "START", false_true=(0, 0.5)), "does not fit INT32"),
        (lambda: gr.State("a", "b", "FP32", [2], initial_state=gr.InitialState([3])), "match"),
        (lambda: gr.SequenceBatching(direct=gr.Direct(), oldest=gr.Oldest()), "not both"),
        (lambda: gr.Engine(resources={"a": -1}), "whole number"),
    ],
)
def test_a_mistake_is_refused_when_the_config_is_made(make, message):
    with pytest.raises(gr.ConfigError, match=message):
        make()
