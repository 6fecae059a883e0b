"""Networks to test, and the independent answers that they are compared with."""

import functools

import numpy as np
import tiny
import torch
from tiny import DEVICE

import common
from common import Example

TARGETS = {"mamba": ["in_proj", "x_proj"]}


def random_examples(seed):
    generator = np.random.default_rng(seed)
    examples = [
        [generator.integers(tiny.VOCABULARY, size=generator.integers(1, 50)) for _ in range(3)] for _ in range(4)
    ]
    examples.append([np.array([5]), np.array([6]), np.array([7])])
    examples.append([np.array([0, 2, 0]), np.array([2]), np.array([0, 0, 2])])  # pad and EOS ids are ordinary tokens
    # From two tokens, sequences share beginnings of every kind: within a prompt, across its end, or all of it.
    examples += [[generator.integers(8, 10, size=generator.integers(1, 5)) for _ in range(3)] for _ in range(8)]
    system = generator.integers(tiny.VOCABULARY, size=20)
    examples += [[np.concatenate([system, prompt]), *answers] for prompt, *answers in examples[-4:] + examples[-1:]]
    return [Example(prompt, tuple(answers)) for prompt, *answers in examples]


def own_log_probs(model, examples):
    results = []
    for prompt, answers in examples:
        for answer in answers:
            ids = torch.tensor([*prompt, *answer], device=DEVICE)
            log_probs = model(ids[None, :-1]).logits[0, len(prompt) - 1 :].float().log_softmax(-1)
            results.append(log_probs.gather(1, ids[len(prompt) :, None])[:, 0])
    return torch.cat(results)


def gradients(model, log_probs):
    (log_probs * torch.linspace(-1, 2, len(log_probs), device=DEVICE)).sum().backward()
    return {
        name.removeprefix("base_model.model."): parameter.grad
        for name, parameter in model.named_parameters()
        if parameter.requires_grad
    }


def network_of(base, adapter, dtype="float32", quantize="none"):
    options = common.ModelOptions(base=base, dtype=dtype, quantize=quantize)
    adapters = common.Adapters(common.load_model(common.Source.find(base, "--base", options), options, DEVICE))
    adapters.load("default", common.read_adapter(adapter, "--adapter", options), train=True)
    adapters.use(("default",))
    return common.fastest_network(adapters, options, common.probe_tokens(tiny.tokenizer()))


def role_of(network):
    return common.Role(network, ("default",))


def plan(network, longest=None, **options):
    longest = longest or network.random_example(2, 2)
    return common.MemoryPlan([role_of(network)], longest, common.TrainingOptions(**options))


def compare(network, base, adapter, tolerance, seed=0, **options):
    expected_model = tiny.load(base, adapter, attn_implementation="eager", **options)
    expected_model.set_requires_grad("default")
    examples = random_examples(seed)
    network.model.zero_grad()
    actual, expected = network.score(examples).log_probs, own_log_probs(expected_model, examples)
    tiny.assert_close(actual, expected, tolerance)
    tiny.assert_close(gradients(network.model, actual), gradients(expected_model, expected), tolerance)


STOPS = set(range(2, 14))


def sampler_of(network, **options):
    sampler = common.Sampler(role_of(network), plan(network, **options), common.SamplingOptions(24, 1.0), STOPS)
    return functools.partial(sampler.sample, role_of(network))


def prompts_and_draws(count):
    generator = np.random.default_rng(0)
    prompts = [generator.integers(tiny.VOCABULARY, size=generator.integers(1, 30)) for _ in range(count)]
    prompts[0] = np.array([2, 0, 2, 9, 2])  # a prompt's own EOS and pad tokens don't count
    prompts[1:4] = [np.array([2, 0, 2]), prompts[0], np.array([2, 0, 7, 7])]  # they share their beginning
    prompts[5:8] = [prompts[4]] * 3  # a group
    return prompts, list(torch.from_numpy(generator.random((count, 24), np.float32)))


def own_margin(policy, reference, pairs):
    with torch.no_grad():
        ratios = [own_log_probs(policy, [pair]) - own_log_probs(reference, [pair]) for pair in pairs]
    lengths = [len(pair.answers[0]) for pair in pairs]
    return sum(0.1 * float(r[:n].sum() - r[n:].sum()) for r, n in zip(ratios, lengths, strict=True)) / len(pairs)


tensor = torch.tensor


def scores_of(scene, responses):
    prompts = [item.conversation for item in (scene.job.items + scene.job.held_out)[: len(responses)]]
    samples = [common.Sample(prompt, None, None, text, text) for prompt, text in zip(prompts, responses, strict=True)]
    with torch.no_grad():
        scores = scene.rewards.score(samples, scene.rollouts.memory, None)[1]
    return [prompt.prompt[0]["content"] for prompt in prompts], scores.tolist()


def own_score(model, ids, label=0):
    with torch.no_grad():
        return model(tensor([ids], device=DEVICE)).logits[0, label].item()
