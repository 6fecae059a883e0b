import os

os.environ |= {"HF_HUB_OFFLINE": "1", "WANDB_MODE": "offline", "PJRT_DEVICE": "CPU", "TPU_SKIP_MDS_QUERY": "1"}
os.environ["HF_HUB_ETAG_TIMEOUT"] = "10"  # the default, for the local Hub, whatever the machine sets for the real one
os.environ["OMP_NUM_THREADS"] = "1"  # tiny models gain nothing from more, and the tests run side by side

import accelerate
import huggingface_hub
import pytest
import tiny
import torch

import common


@pytest.fixture(autouse=True)
def isolated(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(huggingface_hub.constants, "HF_ASSETS_CACHE", str(tmp_path / "assets"))
    monkeypatch.setenv("HF_ASSETS_CACHE", str(tmp_path / "assets"))
    # TF32 would hide differences that the fp32 comparisons are there to find.
    monkeypatch.setattr(torch, "set_float32_matmul_precision", lambda _: None)
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    common.set_up_libraries()
    common.import_bitsandbytes()
    yield
    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)


@pytest.fixture(scope="session")
def base(tmp_path_factory):
    return tiny.save_model(tmp_path_factory.mktemp("models") / "llama")


@pytest.fixture(scope="session")
def pairs(tmp_path_factory):
    return tiny.write_jsonl(tmp_path_factory.mktemp("data") / "pairs.jsonl", tiny.random_pairs(22))


@pytest.fixture(scope="session")
def sft(base, tmp_path_factory):
    path = tmp_path_factory.mktemp("adapters") / "sft"
    return tiny.save_adapter(base, path, r=3, lora_alpha=5, target_modules=r".*\.(q_proj|down_proj)")


@pytest.fixture(scope="session")
def reward_adapter(base, tmp_path_factory):
    path = tmp_path_factory.mktemp("adapters") / "reward"
    return tiny.save_adapter(
        base, path, tiny.CLASSIFIER, seed=2, task_type="SEQ_CLS", target_modules=["v_proj", "up_proj"]
    )


@pytest.fixture(scope="session")
def ppo(base, pairs):
    """Flags for a short run of either PPO script."""
    return {"base": base, "data": pairs, "max_new_tokens": 8, "batch_size": 6, "mini_batch_size": 4, "max_steps": 2}
