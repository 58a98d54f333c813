from pathlib import Path

import pytest
from scipy import stats

from mte import UserError
from mte.workflows.study.distinct import check_distinct
from mte.workflows.study.file import every_run, read_study
from mte.workflows.study.folder import StudyFolder
from mte.workflows.study.summary import paired

SHIPPED = sorted((Path(__file__).parents[3] / "studies").glob("[!_]*.yaml"))
FINAL_SEEDS = (0, 1, 2)
PLAIN = "recipe: tiny/dino\narms:\n  a:\n  b: {mte.enabled: false}\n"


def read(tmp_path, text, *arguments):
    (tmp_path / "s.yaml").write_text(text)
    return read_study(tmp_path / "s.yaml", arguments)


def test_the_interval_is_scipys_for_the_seeds_that_both_arms_have():
    result = paired({0: 50.0, 1: 61.0, 2: 43.5, 3: 99.0}, {2: 41.0, 0: 48.5, 1: 57.0})
    expected = stats.ttest_rel([50, 61, 43.5], [48.5, 57, 41]).confidence_interval(0.95)
    assert result["interval"] == pytest.approx(expected)
    assert result["mean"] == pytest.approx(8 / 3)
    assert paired({0: 2.0}, {0: 1.0})["interval"] is None
    assert paired({0: 2.0}, {1: 1.0}) is None


def test_later_layers_win_and_a_length_in_steps_replaces_one_in_epochs(tmp_path):
    (tmp_path / "own.yaml").write_text("base: tiny/byol\ntrain: {batch_size: 5}")
    text = """
settings: {train.epochs: 2, optimizer.eps: 1, optimizer.lr: 1, teacher.momentum: 0.1}
groups:
  g: {recipe: tiny/dino, optimizer.eps: 2, optimizer.lr: 2, arms: {b: {teacher.momentum: 0.3}}}
arms:
  a:
  b: {recipe: own.yaml, teacher.momentum: 0.2}
grid: {optimizer.warmup: [0, 0.5]}
"""
    _, cells = read(tmp_path, text, "train.steps=7", "optimizer.lr=3")
    assert [cell.run_name(4) for cell in cells[1:3]] == [
        "g.b.optimizer.warmup=0.seed4",
        "g.a.optimizer.warmup=0.5.seed4",
    ]
    assert [cell.against for cell in cells] == [(), ("a",)] * 2
    a, b = (cell.recipe for cell in cells[2:])
    assert (a.objective["name"], b.objective["name"], b.train.batch_size) == ("dino", "byol", 5)
    assert (a.teacher.momentum, b.teacher.momentum) == (0.1, 0.3)
    assert (b.optimizer.eps, b.optimizer.lr, b.optimizer.warmup) == (2, 3, 0.5)
    assert (b.train.steps, b.train.epochs) == (7, None)


def test_a_group_runs_only_its_own_arms_and_compares_among_them(tmp_path):
    text = PLAIN + "  c: {mte.ten: false}\ngroups: {g: , h: {only: [c, b]}}"

    def runs(*arguments):
        _, cells = read(tmp_path, text, *arguments)
        return [".".join((cell.group, cell.arm, *cell.against)) for cell in cells]

    assert runs() == ["g.a", "g.b.a", "g.c.a", "h.b", "h.c.b"]
    assert runs("study.only=a") == ["g.a"]


def test_a_group_may_list_its_own_seeds_and_the_command_outranks_it(tmp_path):
    text = PLAIN + "seeds: [2, 0]\ngroups: {g: , h: {seeds: [7, 2]}}"

    def runs(*arguments):
        _, cells = read(tmp_path, text, "study.only=a", *arguments)
        return [cell.run_name(seed) for cell, seed in every_run(cells)]

    assert runs() == ["g.a.seed2", "h.a.seed2", "g.a.seed0", "h.a.seed7"]
    assert runs("study.seeds=5") == ["g.a.seed5", "h.a.seed5"]


def test_a_group_may_list_its_own_values_for_the_grid(tmp_path):
    text = """
grid: {optimizer.lr: [1, 2], optimizer.eps: [5]}
groups: {g: {grid: }, h: {grid: {optimizer: {lr: [3]}, teacher.momentum: [0.1, 0.2]}}}
"""
    _, cells = read(tmp_path, PLAIN + text, "study.only=a")
    assert [(c.group, c.recipe.optimizer.lr, c.recipe.optimizer.eps) for c in cells] == [
        ("g", 1, 5),
        ("g", 2, 5),
        ("h", 3, 5),
        ("h", 3, 5),
    ]
    assert [cell.recipe.teacher.momentum for cell in cells[2:]] == [0.1, 0.2]
    assert len({cell.run_name(0) for cell in cells}) == 4


@pytest.mark.parametrize(
    ("more", "argument", "cause"),
    [
        ("", "mte.enabled=true", "vary mte.enabled"),
        ("", "seed=1", "study.seeds"),
        ("", "study.seeds=1,1", "listed twice"),
        ("", "study.sedes=1", "study.seeds"),
        ("", "study.only=c", "no arm 'c'"),
        ("  c: {mte.tne: false}", "", "arm 'c'.*mte.ten"),
        ("  c: {against: d}", "", "no other arm 'd'"),
        ("  c: {time_of: d}\n  d:", "", "runs before"),
        ("  c: {data.train: x}", "", "same images"),
        ("  c/d:", "", "also names files"),
        ("groups: {g: {arms: {z: {}}}}", "", "no arm 'z'"),
        ("groups: {g: {only: [z]}}", "", "no arm 'z'"),
        ("groups: {g: {only: {a: 1}}}", "", "only"),
        ("groups: {g: {only: [a]}}", "study.only=b", "No arm is in both"),
        ("  c: {time_of: b}\ngroups: {g: {only: [a, c]}}", "", "runs before"),
        ("grid: {optimizer.lr: 1}", "", "list of different values"),
        (f"grid: {{train.steps: {list(range(1, 200))}}}", "", "1,194 runs"),
        ("groups: {g: {grid: [1]}}", "", "grid"),
        ("groups: {g: {grid: {optimizer.lr: 1}}}", "", "list of different values"),
        ("groups: {g: {grid: {optimizer.lr: [1]}}}", "optimizer.lr=2", "vary optimizer.lr"),
        ("groups: {g: {grid: {seed: [1]}}}", "", "study.seeds"),
        ("groups: {g: {grid: {data.train: [x]}}}", "", "same images"),
        (f"groups: {{g: , h: {{grid: {{train.steps: {list(range(1, 200))}}}}}}}", "", "1,200 runs"),
        ("groups: {g: {seeds: [1, 1]}}", "", "listed twice"),
        ("groups: {g: {seeds: []}}", "", "seeds"),
        ("base: s.yaml", "", "its own base"),
        ("format_version: 2", "", "newer version"),
    ],
    ids=lambda text: text[:20],
)
def test_a_mistake_is_refused_with_its_cause(tmp_path, more, argument, cause):
    with pytest.raises(UserError, match=cause):
        [cell.recipe for cell in read(tmp_path, PLAIN + more, *filter(None, [argument]))[1]]


@pytest.mark.slow
@pytest.mark.parametrize("path", SHIPPED, ids=lambda path: path.stem)
def test_a_shipped_study_has_distinct_arms_names_no_data_and_tunes_on_held_out_images(path):
    config, cells = read_study(path, [])
    assert len({(c.recipe.model_dump_json(), c.time_of, c.untrained) for c in cells}) == len(cells)
    check_distinct(cells, StudyFolder(path / "no_folder"))
    assert all(cell.recipe.data.train is None for cell in cells)
    if path.stem.endswith("_tuning"):
        assert path.with_stem(path.stem.removesuffix("_tuning")) in SHIPPED
        assert config.held_out
    if config.held_out:  # it informs choices, so it shares no seed with a study that judges them
        assert {seed for _, seed in every_run(cells)}.isdisjoint(FINAL_SEEDS)
    else:
        assert not any(cell.point for cell in cells)
        assert config.seeds == FINAL_SEEDS
