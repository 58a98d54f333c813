import pytest

from mte import UserError, study
from mte.workflows.study.distinct import check_distinct
from mte.workflows.study.file import read_study
from mte.workflows.study.folder import StudyFolder

NO_MASK = "recipe: cifar10/mocov3\narms: {full: , no_mask: {mte.mask: false}}\n"
ON_AND_OFF = "arms: {plain: {mte.enabled: false}, mte: }\n"
SLOW_TEACHER = "arms: {a: , b: {teacher.momentum: 0.5}}\n"


def check(tmp_path, text):
    (tmp_path / "s.yaml").write_text(text)
    _, cells = read_study(tmp_path / "s.yaml", [])
    check_distinct(cells, StudyFolder(tmp_path / "out"))
    return cells


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (NO_MASK, r"'full' and 'no_mask' .* no effect: mte\.mask\. Change mte\.cls_tokens"),
        ("recipe: adapt\n" + ON_AND_OFF, "'plain' and 'mte' .* repeat the recipe's values"),
        (
            SLOW_TEACHER + "groups: {g: {recipe: tiny/byol}, h: {recipe: tiny/simclr}}",
            r"in the group 'h'.* teacher\.momentum",
        ),
        (
            "recipe: demo\ngrid: {mte.cls_start_std: [0.02, 1]}\n" + ON_AND_OFF,
            r"grid would repeat.* mte\.cls_start_std",
        ),
    ],
)
def test_a_comparison_of_a_run_with_itself_is_refused_before_any_image_is_read(
    text, cause, tmp_path
):
    (tmp_path / "s.yaml").write_text(text)
    with pytest.raises(UserError, match=cause):
        study(tmp_path / "s.yaml", out=tmp_path / "out")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("text", "count"),
    [
        (NO_MASK + "settings: {mte.cls_tokens: 4}", 2),
        (NO_MASK + "grid: {mte.cls_tokens: [0, 4]}", 4),
        ("recipe: tiny/byol\ngrid: {mte.cls_start_std: [0.02, 1]}\n" + ON_AND_OFF, 4),
        ("recipe: tiny/byol\narms: {a: , b: {untrained: true}, c: {time_of: a}}", 3),
        ("recipe: tiny/byol\narms: {a: , b: {data.workers: 3}}", 2),
        ("recipe: tiny/byol\narms: {a: {views.size: 224}, b: {views.size: auto}}", 2),
        ("recipe: adapt\narms: {a: , b: {backbone.patch_size: 16}}", 2),
        (NO_MASK + "settings: {train.start_from: earlier}", 2),
    ],
)
def test_a_difference_anywhere_in_a_group_is_enough(text, count, tmp_path):
    assert len(check(tmp_path, text)) == count


def test_a_folder_may_finish_what_it_began_but_not_add_more_of_it(tmp_path):
    rows = [{"group": "", "point": {}, "arm": arm} for arm in ("full", "no_mask")]
    StudyFolder(tmp_path / "out").write({"rows": rows}, {})
    check(tmp_path, NO_MASK)
    with pytest.raises(UserError, match="no_ten"):
        check(tmp_path, NO_MASK.replace("}}", "}, no_ten: {mte.ten: false}}"))
