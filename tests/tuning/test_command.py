import asyncio
import re
from xml.etree import ElementTree

import pytest

import greenroom as gr
from greenroom.cli.main import main
from greenroom.observe import tracefile
from greenroom.tools.tune import plot
from greenroom.tools.tune.recording import read_recording
from greenroom.tools.tune.simulator import Result
from support import Recorder, at, batching, rows
from tuning.traffic import at_random, from_callers, timed, traced

SVG = "{http://www.w3.org/2000/svg}"


@pytest.fixture
def tune(tmp_path, capsys):
    def tune(trace, *arguments, status=0):
        tracefile.save(trace, path := tmp_path / "trace.json")
        assert main(["tune", str(path), *arguments]) == status
        printed = capsys.readouterr()
        return printed.err if status else printed.out

    return tune


def words(printed):
    return " ".join(printed.split())


def advised(printed):
    return eval(re.search(r"gr\.ModelConfig\(\n.*?\n    \)", printed, re.DOTALL)[0])


def row(printed, name):
    """Its throughput and its p99 in milliseconds."""
    found = re.search(rf"^  {name} +([\d,]+)(?: +([\d.]+) ms){{3}}", printed, re.MULTILINE)
    return int(found[1].replace(",", "")), float(found[2])


def test_the_printed_config_does_what_was_promised(tune):
    send = at_random(300, 200)
    printed = tune(traced(batching(32, max_queue_delay=0.00797), send))
    real = read_recording(traced(advised(printed), send)).observed
    assert row(printed, "A") == (round(real.throughput), round(real.p99 * 1000, 2))
    assert row(printed, "As it ran") == row(printed, "Replayed") == row(printed, "B")
    assert row(printed, "A")[1] < 0.8 * row(printed, "B")[1]


def test_a_delay_that_buys_nothing_is_dropped_though_the_trace_has_no_batches_as_small(tune):
    printed = tune(traced(batching(32, max_queue_delay=0.00797), at_random(1000, 400)))
    assert "at size 1 " not in printed
    assert advised(printed).dynamic_batching == gr.DynamicBatching(max_queue_delay=0)


def test_with_a_limit_on_p99_it_keeps_batches_below_where_the_model_slows_down(tune):
    model = timed(lambda size: 4.001 + (0.1 * size if size <= 4 else 3 * size))
    printed = tune(traced(batching(8), at_random(350, 250), model), "--p99", "0.03")
    (best, p99), (recorded, _) = row(printed, "A"), row(printed, "B")
    assert p99 <= 30 and best > 1.5 * recorded
    real = read_recording(traced(advised(printed), at_random(0.8 * best, 250), model)).observed
    assert real.p99 <= 0.03 and real.lost <= 0.01 and real.mean_rows <= 4


def test_a_size_that_was_never_run_is_only_a_hunch(tune):
    printed = words(tune(traced(batching(16), from_callers(24))))
    assert "from 24 callers that each waited" in printed
    assert "Keep the settings" in printed
    assert "Note: max_batch_size=32, max_queue_delay=0 may be better still" in printed


def test_the_kind_of_traffic_can_be_given_where_the_trace_cannot_tell(tune):
    async def evenly(call):
        await asyncio.gather(*(at(n / 2, call, rows(1)) for n in range(120)))

    paced = traced(batching(1, instances=10), evenly)
    assert "9 callers that each waited for an answer (if not: --traffic open)" in tune(paced)
    assert "At 4,000 requests a second" in tune(paced, "--traffic", "open", "--load", "2")
    slow = traced(batching(1), from_callers(2, count=100, think_ms=20))
    assert "callers" not in tune(slow)
    assert "With 4 callers" in tune(slow, "--traffic", "closed", "--load", "2")


def test_a_load_beyond_the_trace_and_more_instances_are_called_guesses(tune):
    printed = tune(traced(batching(32), at_random(300, 200)), "--load", "10", "--instances", "2")
    assert advised(printed).instance_group[0].count == 2
    assert "A's figures are a guess" in printed
    assert "Each instance is taken to be as quick" in printed


def test_a_function_gets_a_decorator(tune):
    @gr.batched(preferred_batch_size=[16], max_queue_delay=0.00797)
    async def work(items):
        return await timed()(type("Items", (list,), {"size": len(items)})(items))

    printed = tune(traced(None, at_random(300, 150), work))
    assert "leave out preferred_batch_size" in printed
    assert callable(eval(re.search(r"@(gr\.batched\(.*\))", printed)[1]))


@pytest.mark.parametrize(
    ("config", "model", "arguments", "expected"),
    [
        (batching(8), None, ["--p99", "0.001"], "No setting that was tried meets"),
        (gr.ModelConfig(), None, [], "no batch dimension"),
        (gr.ModelConfig(max_batch_size=8, dynamic_batching=False), None, [], "Keep the settings"),
        (batching(8), timed(lambda _: 0), [], "The model is so quick"),
        (batching(8, hooks=gr.BatchHooks()), None, [], "Batching hooks are not replayed"),
        (batching(8, latency_target=0.01), None, ["--load", "100"], "Even A cannot keep up"),
        (batching(8), timed(lambda _: 0.05), [], "what batching gains is unknown"),
    ],
)
def test_it_says_what_it_cannot_do(tune, config, model, arguments, expected):
    assert expected in words(tune(traced(config, at_random(100, 100), model), *arguments))


def test_answers_from_the_cache_are_left_out(tune):
    config = batching(config={"response_cache": gr.ResponseCache()})
    printed = tune(traced(config, at_random(100, 150, inputs=lambda n: rows(n % 120))))
    assert "120 requests" in printed
    assert "30 requests that the cache answered are left out" in printed


def test_failures_are_noted_and_requests_that_were_still_waiting_are_left_out(tune):
    async def send(call):
        await at_random(100, 120, inputs=lambda n: rows(9 if n < 3 else 1))(call)
        send.waiting = [at(0, call, rows(1)) for _ in range(50)]
        await asyncio.sleep(0.001)

    printed = tune(traced(batching(1), send, Recorder(4, poison=[9])))
    assert "120 requests" in printed
    assert "3 requests that failed or were cancelled succeed in a replay" in printed


def test_the_top_of_the_plot_says_when_it_also_holds_points_beyond_the_scale():
    def plotted(*p99s):
        results = [
            Result(throughput=100 * n, p50=0, p90=0, p99=p99, lost=0, mean_rows=1)
            for n, p99 in enumerate(p99s, 1)
        ]
        return plot.as_text([plot.PlotLine("", results)]).splitlines()[1].strip()

    assert re.fullmatch(r"100 ms\+ \| +A", plotted(0.01, 9))
    assert plotted(0.01, 0.06) == "100 ms |"


def test_the_svg_has_each_line_and_keeps_a_name_as_text(tune, tmp_path):
    trace = traced(batching(8), at_random(300, 100), name="<script>&\x01")
    printed = tune(trace, "--svg", str(tmp_path / "plot.svg"))
    root = ElementTree.parse(tmp_path / "plot.svg").getroot()
    assert root.find(f"{SVG}title").text == r"Model '<script>&\x01'"
    labels = re.findall(r"^  [A-D]  (max_batch_size.*)", printed, re.MULTILINE)
    assert len(labels) > 1 and set(labels) < {text.text for text in root.iter(f"{SVG}text")}
    points = [(float(c.get("cx")), float(c.get("cy"))) for c in root.iter(f"{SVG}circle")]
    assert len(points) > 3 * len(labels) and all(0 < x < 760 and 0 < y < 400 for x, y in points)
    assert "Cannot write" in tune(trace, "--svg", str(tmp_path / "no/plot.svg"), status=1)


def test_a_trace_that_cannot_be_tuned_is_refused_with_its_cause(tune, tmp_path, capsys):
    short = traced(batching(8), at_random(300, 20))
    assert "holds 20 answered requests of 'm', and tuning needs 100" in tune(short, status=1)
    assert "no model named 'x'. It has ['m/1']" in tune(short, "--model", "x", status=1)
    stateful = gr.ModelConfig(max_batch_size=2, sequence_batching=gr.SequenceBatching())
    assert "'m' is stateful" in tune(traced(stateful, at_random(1, 0)), status=1)
    assert main(["tune", str(tmp_path / "missing.json")]) == 1
    assert "Cannot read" in capsys.readouterr().err


@pytest.mark.parametrize(
    "arguments", [["--p99", "50ms"], ["--load", "0"], ["--load", "nan"], ["--load=2", "--p99=1"]]
)
def test_wrong_flags_are_refused(arguments):
    with pytest.raises(SystemExit, match="2"):
        main(["tune", "trace.json", *arguments])
