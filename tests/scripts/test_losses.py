"""The preference losses for which TRL has other trainers than DPO's."""

import types

import datasets
import pytest
import tiny
import torch
import trl
from chats import encode
from references import own_log_probs

import train_dpo


@pytest.mark.parametrize("loss", ["simpo", "orpo"])
def test_losses_without_a_reference_equal_trls(base, sft, loss, monkeypatch):
    from trl.experimental.cpo import CPOTrainer
    from trl.experimental.orpo import ORPOTrainer

    data, gradients = tiny.write_jsonl("pairs.jsonl", tiny.random_pairs(4)), tiny.spy_on_gradients(monkeypatch)
    options = {"adapter": sft, "eval_fraction": 0, "micro_batch_tokens": 90, "max_grad_norm": 1e6}
    (line,) = tiny.train(train_dpo, base=base, data=data, loss=loss, **options)
    model = tiny.trainable(base, sft)
    sides = [[own_log_probs(model, [(prompt, [answers[side]])]) for prompt, answers in encode(data)] for side in (0, 1)]
    means = [torch.stack([tokens.mean() for tokens in side]) for side in sides]
    trainer = types.SimpleNamespace(accelerator=types.SimpleNamespace(device=tiny.DEVICE), beta=0.1)
    if loss == "simpo":
        vars(trainer).update(beta=2.0, simpo_gamma=0.5, loss_type="simpo", label_smoothing=0.0, alpha=0.0)
        expected = CPOTrainer.cpo_loss(trainer, *means)[0].mean()
    else:
        expected = -torch.cat(sides[0]).mean() - ORPOTrainer.odds_ratio_loss(trainer, *means)[0].mean()
    expected.backward()
    assert line["loss"] == pytest.approx(expected.item(), rel=1e-4)
    tiny.assert_close(gradients[0], torch.cat([p.grad.flatten() for p in model.parameters() if p.requires_grad]))


def test_kto_on_thumbs_equals_trls(base, sft, monkeypatch):
    records = [
        {"prompt": pair["prompt"], "completion": pair["chosen" if index % 4 else "rejected"], "label": bool(index % 4)}
        for index, pair in enumerate(tiny.random_pairs(24))
    ]
    gradients, kls, mismatched = tiny.spy_on_gradients(monkeypatch), [], train_dpo.Preferences.mismatched_kl
    monkeypatch.setattr(train_dpo.Preferences, "mismatched_kl", lambda *a: kls.append(mismatched(*a)) or kls[-1])
    options = {"adapter": sft, "eval_fraction": 0, "lr": 2e-3, "warmup": 0, "bad_weight": 1.5}
    tiny.train(train_dpo, base=base, data=tiny.write_jsonl("thumbs.jsonl", records), loss="kto", **options)
    monkeypatch.setattr(datasets.Dataset, "shuffle", lambda dataset, **_: dataset)
    trainer = trl.KTOTrainer(
        tiny.trainable(base, sft),
        args=trl.KTOConfig(**tiny.trl_settings(6), undesirable_weight=1.5),
        train_dataset=datasets.Dataset.from_list(tiny.in_our_order(records)),
        processing_class=tiny.tokenizer(),
    )
    assert tiny.column("loss") == pytest.approx(tiny.trl_losses(trainer), rel=1e-4)
    assert max(kls) > 0.05
    for step in range(6):
        tiny.assert_close(gradients[step], gradients[6 + step], 1e-3)


def test_a_full_finetune_starts_at_its_reference_and_is_saved_whole(base, pairs):
    lines = tiny.train(train_dpo, base=base, data=pairs, full_finetune=True, lr=2e-4, eval_steps=2, show_samples=1)
    assert lines[0]["margin"] == 0
    assert lines[-1]["eval_loss"] < 0.68
    assert not torch.allclose(tiny.logits(tiny.load("out")), tiny.logits(tiny.load(base)), atol=1e-2)
