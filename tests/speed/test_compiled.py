"""The compiled step against the plain one. Few tests generate code, since that is slow."""

import logging
import signal
from contextlib import nullcontext
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch
from torch._dynamo.backends.debugging import aot_eager

import mte
from mte.core.compiling import compiled, region
from mte.core.errors import UserError
from mte.core.objective import Objective
from mte.core.overrides import read_yaml
from mte.engine.compile_choice import compiles
from mte.engine.config import TrainConfig
from mte.engine.parallel.launch import Processes
from mte.objectives import OBJECTIVES
from mte.objectives.byol import Byol
from mte.workflows.pretrain.assembly import assemble
from mte.workflows.pretrain.training import train_recipe
from tests.engine.launching import assert_same_run, figures
from tests.speed.test_device_path import CPU, recipe

GPU = Processes(torch.device("cuda"))
SHALLOW = {"backbone.depth": 1, "train.log_every": 1, "optimizer.eps": 1e-3}
WARMING = {"objective.final_teacher_temperature": 0.07, "objective.temperature_warmup": 0.6}
SWIN = {
    "name": "swin_tiny_patch4_window7_224",
    "args": {"embed_dim": 8, "depths": [2], "num_heads": [1], "window_size": 4},
}
CASES = [
    (name, {"mte.enabled": with_mte} | (WARMING if name in ("dino", "ibot", "dinov2") else {}))
    for name, kind in OBJECTIVES.items()
    for with_mte in ([False, True] if issubclass(kind, Objective) else [False])
]


class Counting:
    """A backend that notes each graph."""

    def __init__(self, backend=aot_eager):
        self.graphs, self.backend = [], backend

    def __call__(self, graph, inputs):
        self.graphs.append(graph)
        return self.backend(graph, inputs)


def as_traced(graph, inputs):
    return graph.forward


@pytest.fixture
def backend(monkeypatch):
    """What runs compile with, in place of Inductor."""
    counting = Counting()
    monkeypatch.setattr("mte.engine.loop.compiled", partial(compiled, counting))
    return counting


@pytest.fixture(autouse=True)
def _without_torchs_trace(monkeypatch):
    """pytest gives this logger a handler, for which torch would print every graph."""
    monkeypatch.setattr("torch._logging._internal.trace_log", logging.Logger("unheard"))


def in_float64(batch):
    local = None if batch.local_views is None else batch.local_views.double()
    return replace(batch, global_views=batch.global_views.double(), local_views=local)


def steps_of(settings, backend=None):
    """Each step's loss, gradients and running state, and what failed to compile."""
    run, steps = assemble(settings, Processes(CPU)), []
    learner, batches = run.learner, list(map(in_float64, run.loader.batches(0, 3)))
    for module in filter(None, (*learner.networks(), learner.state, learner.frozen)):
        module.double()
    with compiled(backend) if backend else nullcontext() as compiler:
        for batch in batches:
            torch.manual_seed(batch.step)
            loss, _, observed, _ = learner.run_pass(batch, batch.step / 3)
            loss.backward()
            gradients = {
                k: p.grad.clone() for k, p in learner.parameters().items() if p.grad is not None
            }
            learner.student.zero_grad()
            learner.commit(loss.isfinite(), [observed])
            state = {name: x.clone() for name, x in learner.state.state_dict().items()}
            steps.append((loss.detach(), gradients, state))
    return steps, compiler.failures if backend else []


def assert_plain_steps(settings, backend, graphs=1, failure=None):
    steps, failures = steps_of(settings, backend)
    assert [failure in line for line in failures] == [True] if failure else not failures
    assert len(backend.graphs) == graphs
    torch.testing.assert_close(steps, steps_of(settings)[0], rtol=1e-6, atol=1e-8)


@pytest.mark.slow
@pytest.mark.parametrize(("name", "keys"), CASES, ids=str)
def test_each_objective_is_one_graph_with_the_plain_losses_and_gradients(name, keys):
    frozen_teacher = name == "distill"  # which is a region of its own
    assert_plain_steps(recipe(name, **SHALLOW, **keys), Counting(), 1 + frozen_teacher)


@pytest.mark.slow
@pytest.mark.parametrize(
    "keys",
    [
        {"backbone.position": "sincos,rope,cope,sape2,peg", "backbone.depth": 2},
        {"backbone.stem": "conv"},
        {"backbone.position": "mpvg,cpe", "backbone.depth": 2},
        {"backbone.position": "lape", "train.activation_checkpointing": True},
        {"objective.balancing": "centring", "objective.separate_patch_head": False},
        {"objective.mask_probability": 0},
        {"backbone": SWIN},
        {"backbone": {"name": "vit_tiny_patch16_224", "args": {"depth": 1, "embed_dim": 24}}},
    ],
    ids=str,
)
def test_so_it_is_with_other_backbones_position_schemes_and_options(keys):
    shallow = {} if "backbone" in keys else SHALLOW
    assert_plain_steps(recipe("dinov2", **shallow | keys), Counting(as_traced))


@pytest.mark.slow
def test_prototypes_in_chunks_give_the_same(monkeypatch):
    monkeypatch.setattr("mte.objectives.prototypes._COMPILED_WEIGHTS", 160 * 50)
    assert_plain_steps(recipe("ibot", **SHALLOW), backend := Counting())
    assert backend.graphs[0].code.count("tag_activation_checkpoint") >= 3


@pytest.mark.slow
def test_so_do_scaled_logits_in_place_of_normalised_prototypes():
    keys = {"objective.bottleneck_dim": 256}  # beside which all the rows are few
    assert_plain_steps(recipe("ibot", **SHALLOW, **keys), backend := Counting(as_traced))
    assert "movedim" not in backend.graphs[0].code


@pytest.mark.parametrize("name", ["ibot", "dinov2"])
@pytest.mark.parametrize("images", [4, 64])
def test_masks_are_padded_to_one_count_with_little_waste(name, images):
    kind, setting = OBJECTIVES[name], mte.Setting(8, None, 0, batch_size=images)
    objective = kind(kind.config_type(prototypes=2), setting)
    batches = (mte.Batch(torch.empty(2), None, None, step, range(images)) for step in range(40))
    with compiled():
        passes = [objective.pass_inputs(batch, 0.0) for batch in batches]
    assert len({each["index"].shape for each in passes}) == 1
    for each in passes:
        assert np.array_equal(each["index"][each["weight"] > 0], np.flatnonzero(each["where"]))
    if images == 64:
        assert np.mean([each["weight"] > 0 for each in passes]) > 0.55


def test_a_pass_that_masks_more_than_its_count_loses_no_patch(monkeypatch):
    monkeypatch.setattr("mte.objectives.ibot._DEVIATIONS", -3)
    kind = OBJECTIVES["ibot"]
    objective = kind(kind.config_type(prototypes=2), mte.Setting(8, None, 0))
    with compiled():
        inputs = objective.pass_inputs(mte.Batch(torch.empty(2), None, None, 0, range(8)), 0.0)
    assert len(inputs["index"]) == inputs["where"].size
    assert (inputs["weight"] > 0).sum() == inputs["where"].sum()


class Stepwise(Byol):
    """Reads the step in the way that `config.layers` numbers."""

    def target(self, output, batch, progress):
        ways = [lambda: 1 + progress, lambda: 2 - (batch.step == 1), lambda: 1 + bool(progress)]
        return output + ways[self.config.layers - 1]()


@pytest.mark.slow
@pytest.mark.parametrize("way", [1, 2, 3])
def test_an_objective_that_reads_the_step_has_its_blocks_compiled(way):
    keys = {"objective.name": f"{__name__}:Stepwise", "objective.layers": way}
    settings = recipe("byol", **keys, **{"backbone.depth": 3, "backbone.drop_path": 0})
    # The teacher's blocks share one graph, and the student's another.
    assert_plain_steps(settings, Counting(as_traced), graphs=2, failure="only its blocks")


@pytest.mark.slow
def test_compiled_blocks_can_be_recomputed():
    keys = {"objective.name": f"{__name__}:Stepwise", "train.activation_checkpointing": True}
    assert_plain_steps(recipe("byol", **keys), Counting(), graphs=2, failure="only its blocks")


@pytest.mark.slow
def test_a_run_thaws_stops_and_continues_exactly_and_keeps_its_choice(backend, tmp_path):
    def stop(record):
        if record["step"] == 2:
            signal.raise_signal(signal.SIGTERM)

    keys = {"data.train": "builtin:fashion-mnist#test", "data.workers": 0, "train.steps": 6}
    keys |= SHALLOW | {"backbone.drop_path": 0.2, "optimizer.freeze.prototypes": 0.7}
    mte.pretrain("tiny/ibot", keys, out=tmp_path / "plain")
    assert not backend.graphs
    mte.pretrain("tiny/ibot", keys | {"train.compile": True}, out=tmp_path / "whole")
    graphs = len(backend.graphs)
    assert sum("scaled_dot_product_attention" in graph.code for graph in backend.graphs) == 1
    assert_same_run(tmp_path / "whole", tmp_path / "plain")

    run = tmp_path / "run"
    assert not mte.pretrain("tiny/ibot", keys | {"train.compile": True}, out=run, callback=stop)[
        "finished"
    ]
    mte.pretrain("tiny/ibot", keys, out=run)
    assert len(backend.graphs) == 3 * graphs
    assert_same_run(run, tmp_path / "whole", tolerance=0)
    stored = [read_yaml(tmp_path / name / "config.yaml") for name in ("plain", "run")]
    assert [config["train"]["compile"] for config in stored] == [False, True]


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_a_pass_is_one_graph_in_half_precision_too(precision, backend, tmp_path):
    backend.backend = as_traced
    keys = SHALLOW | {"train.precision": precision, "train.steps": 16, "views.local_count": 1}
    train_recipe(recipe("dinov2", **keys), tmp_path / "plain")
    assert train_recipe(
        recipe("dinov2", **keys, **{"train.compile": True}), tmp_path / "run"
    ).compiled
    assert sum("scaled_dot_product_attention" in graph.code for graph in backend.graphs) == 1
    first, plain = (figures(tmp_path / name, "loss")[0] for name in ("run", "plain"))
    assert first == pytest.approx(plain, rel=0.02)


@pytest.mark.parametrize("elsewhere", [[], ["No compiler there."]])
def test_several_processes_all_compile_or_none(elsewhere, monkeypatch):
    monkeypatch.setattr("mte.core.compiling.gather_objects", lambda own: [own, elsewhere])
    later = region(lambda x: x + 1)
    with compiled(backend := Counting(as_traced)) as compiler:
        compiler.agree(CPU)
        backend.backend = lambda *_: 1 / 0
        with nullcontext() if elsewhere else pytest.raises(UserError, match="compile=false"):
            assert later(torch.ones(1)) == 2
    assert compiler.failures == elsewhere


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_generated_code_transposes_16_bit_numbers_rightly(dtype):
    @region
    def gradients_of_a_heads_layer(upstream, hidden):
        rows = torch.ops.aten.gelu_backward(upstream.mT, hidden.mT).contiguous()
        return rows, rows.sum(0)

    inputs = torch.randn(2, 128, 256, generator=torch.Generator().manual_seed(0)).to(dtype)
    with compiled() as compiler:
        rows, _ = gradients_of_a_heads_layer(*inputs)
    if not compiler.works:
        pytest.skip(compiler.failures[0])
    torch.testing.assert_close(rows, gradients_of_a_heads_layer(*inputs)[0], atol=0.01, rtol=0.01)


@pytest.mark.slow
def test_without_a_compiler_the_run_goes_on_and_says_so_once(tmp_path, caplog):
    train_recipe(recipe("byol", **SHALLOW), tmp_path / "plain")
    with torch._inductor.config.patch({"cpp.cxx": (str(tmp_path / "no compiler"),)}):
        run = train_recipe(recipe("byol", **SHALLOW, **{"train.compile": True}), tmp_path / "run")
    (line,) = (
        r.message for r in caplog.records if r.levelno >= logging.WARNING and "mte" in r.name
    )
    assert "goes on uncompiled" in line
    assert run.compile_failures == [line]
    assert_same_run(tmp_path / "run", tmp_path / "plain", tolerance=0)


@pytest.mark.parametrize(
    ("keys", "processes", "steps", "expected"),
    [
        ({}, GPU, 100_000, True),
        ({}, GPU, 300, False),
        ({}, Processes(CPU), 100_000, False),
        ({"compile": False}, GPU, 100_000, False),
        ({"compile": "true"}, Processes(CPU), 1, True),
        ({"cuda_graphs": True}, GPU, 300, True),
    ],
)
def test_what_is_compiled_unasked(keys, processes, steps, expected):
    assert compiles(TrainConfig(**keys), processes, steps) is expected


@pytest.mark.parametrize(
    ("keys", "processes"),
    [({}, Processes(CPU)), ({"compile": False}, GPU), ({}, Processes(GPU.device, deepspeed=True))],
)
def test_cuda_graphs_are_refused_where_there_would_be_none(keys, processes):
    with pytest.raises(UserError, match="cuda_graphs=false"):
        compiles(TrainConfig(cuda_graphs=True, **keys), processes, 10)


@pytest.mark.slow
def test_generated_code_trains_as_the_plain_step_does(tmp_path):
    keys = SHALLOW | WARMING | {"views": {"local_count": 1, "local_size": 16}}
    train_recipe(recipe("ibot", **keys), tmp_path / "plain")
    run = train_recipe(recipe("ibot", **keys, **{"train.compile": True}), tmp_path / "run")
    assert not run.compile_failures
    assert_same_run(tmp_path / "run", tmp_path / "plain")
