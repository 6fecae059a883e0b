"""PPO whose policy, reference, reward and value are LoRA adapters on one 4-bit base, which is loaded once.

python train_ppo_multiadapter.py --base MODEL --data prompts.jsonl --reward-adapter reward --output out
"""

import argparse
import functools
from collections.abc import Sequence

import common
import train_ppo
from common import Adapter, Chat, Network, UserError
from train_ppo import Role, Roles


def build_parser() -> argparse.ArgumentParser:
    parser = train_ppo.ppo_parser(__doc__)
    add = parser.add_argument_group("roles").add_argument
    add("--reward-adapter", help="a LoRA with a `score` head, as `trl reward` saves it")
    add("--value-adapter", help="a LoRA that is trained as the value, or an earlier run's value/ folder")
    add("--ref-adapter", help="a LoRA that makes the reference; by default that is the policy at step 0")
    parser.set_defaults(quantize="nf4", max_new_tokens=128, temperature=1.0)
    parser.set_defaults(kl_coef=0.2, adaptive_kl=True, early_stop_kl=0.1)
    return parser


class AdaptersOnOneBase:
    """This script's roles. The constructor reads and checks the adapters, and `load` puts them on the base."""

    RECIPE = "ppo-multiadapter"
    PROMPT_LENGTH = 4096

    def __init__(self, args: argparse.Namespace, chat: Chat, prompts: list[train_ppo.Prompt]) -> None:
        self.args = args
        if not args.reward_adapter:
            raise UserError("--reward-adapter is needed. docs/reward-adapter.md shows how to train one from pairs.")
        if args.shard:
            raise UserError(
                "--shard can't split a base that serves four roles. Without it, torchrun gives each GPU one."
            )
        self.reward = common.read_adapter(args.reward_adapter, "--reward-adapter", args.base, args)
        self.hashes = {"the reward adapter": common.hash_adapter(self.reward)}
        self.reward_head = train_ppo.take_head(self.reward)
        if self.reward_head is None:
            raise UserError(f"{self.reward.name}: its file holds no `score` head. Train it with task type SEQ_CLS.")
        # Never the policy's tokenizer, whose template --chat-template may have replaced.
        tokenizer = common.load_tokenizer(args.base, args, args.reward_adapter)
        self.reward_input = train_ppo.RewardInput(tokenizer, common.load_config(args.base, "--base", args), prompts)

        self.value_head = train_ppo.read_value_head(args.value_adapter)
        self.value, self.reference = None, None
        if args.value_adapter and self.value_head is None:
            self.value = common.read_adapter(args.value_adapter, "--value-adapter", args.base, args)
            self.value_head = train_ppo.take_head(self.value)
        if args.ref_adapter:
            self.reference = common.read_adapter(args.ref_adapter, "--ref-adapter", args.base, args)
        self.hashes["the reference adapter"] = common.hash_adapter(self.reference)

    def load(self, network: Network, start: Adapter | None) -> Roles:
        args, adapters = self.args, network.adapters
        policy, reference = (Role(network, names) for names in common.add_policy_adapters(adapters, start, args))
        if self.reference:
            adapters.load("reference", self.reference, train=False)
            reference = Role(network, ("reference",))

        value = policy._replace(head=train_ppo.make_head(network, self.value_head, "--value-adapter", train=True))
        if self.value:
            adapters.load("critic", self.value, train=True)
            value = value._replace(adapters=("critic",))

        adapters.load("reward", self.reward, train=False)
        scorer = Role(
            network, ("reward",), train_ppo.make_head(network, self.reward_head, self.reward.name, train=False)
        )
        reward = self.reward_input.scored_by(functools.partial(train_ppo.last_token_scores, scorer))
        return Roles(policy, reference, value, reward, args.base)


def main(argv: Sequence[str] | None = None) -> None:
    common.execute(build_parser(), argv, functools.partial(train_ppo.train, loader_class=AdaptersOnOneBase))


if __name__ == "__main__":
    main()
