import json

import pytest

from mte.core.batch import BatchSplit
from mte.core.errors import UserError
from mte.engine.parallel.launch import start_processes
from mte.engine.parallel.zero_config import deepspeed_config


def test_without_a_launcher_there_is_one_process():
    processes = start_processes("cpu")
    assert (processes.device.type, processes.count, processes.is_main) == ("cpu", 1, True)


@pytest.mark.parametrize(
    ("environment", "message"),
    [
        ({"WORLD_SIZE": "2", "RANK": "1"}, "its own copy"),
        ({"LOCAL_RANK": "1"}, "cannot find the others"),
        ({"ACCELERATE_USE_FSDP": "true"}, "FSDP"),
        ({"ACCELERATE_USE_DEEPSPEED": "true"}, "no launcher"),
        ({"ACCELERATE_USE_DEEPSPEED": "true", "ACCELERATE_USE_CPU": "true"}, "use DDP instead"),
    ],
)
def test_misleading_launches_are_refused(monkeypatch, environment, message):
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(UserError, match=message):
        start_processes("cpu")


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("ZERO_STAGE", "0", "zero_stage 1, 2 or 3"),
        ("OFFLOAD_OPTIMIZER_DEVICE", "cpu", "offload_optimizer is not supported"),
        ("CONFIG_FILE", "missing.json", "cannot be read"),
    ],
)
def test_deepspeed_settings_that_cannot_be_honoured_are_refused(monkeypatch, name, value, message):
    monkeypatch.setenv(f"ACCELERATE_DEEPSPEED_{name}", value)
    with pytest.raises(UserError, match=message):
        deepspeed_config(BatchSplit(4))


def test_a_deepspeed_file_tunes_the_sharding_and_the_recipe_decides_the_rest(
    tmp_path, monkeypatch, caplog
):
    deepspeed_config(BatchSplit(4))
    assert not caplog.text
    zero = {"stage": 3, "reduce_bucket_size": 1000, "allgather_bucket_size": "auto"}
    file = tmp_path / "zero.json"
    file.write_text(json.dumps({"zero_optimization": zero, "gradient_clipping": 3.0}))
    monkeypatch.setenv("ACCELERATE_DEEPSPEED_CONFIG_FILE", str(file))
    config = deepspeed_config(BatchSplit(4, 2, 3))
    assert config["zero_optimization"]["reduce_bucket_size"] == 1000
    assert (config["gradient_clipping"], config["gradient_accumulation_steps"]) == (0, 3)
    assert "gradient_clipping is ignored" in caplog.text
