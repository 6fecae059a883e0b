"""A teacher: its files, the prompts that it sees, and its distribution over the student's tokens.

The student's start is the student before training. A role is a network with some of its adapters active, and a chat
is a tokenizer with its template. A job is all that is settled before weights load.
"""

import dataclasses
import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from src.data.chat import Chat
from src.data.encoding import Encoder
from src.data.messages import LITERAL, Conversation, Unusable, leading_system, message
from src.data.template import names_option, set_template
from src.devices import process_count, to_device
from src.errors import UserError, say
from src.flags import flag
from src.model.adapter_files import Adapter, is_same_base, read_adapter
from src.model.adapters import Adapters
from src.model.checks import probe_tokens
from src.model.fast_paths import fastest_network
from src.model.fitting import check_disk, check_gpus, training_bytes
from src.model.head import chunked_figures
from src.model.loading import default_quantize, load_model
from src.model.memory import MemoryPlan
from src.model.network import ForwardPath
from src.model.policy import SideAdapter
from src.model.roles import Role
from src.model.sources import Source, context_length, tokenizer_source
from src.options import ModelOptions
from src.recipe.job import WEIGHTS_OF, Job
from src.rollout.episodes import Episode
from src.rollout.sampling import SamplingOptions
from src.sequences import Example, Tokens

TEMPLATE_TOKENS = 256  # the teacher's template may lengthen a prompt by this much before the prompt is cut
# Takes the student's and the teacher's log-probabilities, each [tokens, vocabulary], and returns [tokens].
Divergence = Callable[[Tensor, Tensor], Tensor]


@dataclass(frozen=True)
class TeacherOptions:
    """teacher"""

    teacher: str | None = flag(
        None, "a model or an adapter with the student's vocabulary; by default the student's start"
    )
    teacher_prompt: str | None = flag(None, "a system message that only the teacher gets", metavar="TEXT")
    teacher_quantize: str = flag(None, "by default nf4 only where a GPU is too small", choices=["nf4", "none"])


def end_of_turn_id(chat: Chat) -> int:
    """The token with which a model of this template ends its answers."""
    written = [index for index in chat.encode_one(chat.end_of_turn) if index in chat.ending_ids]
    return written[0] if written else chat.tokenizer.eos_token_id


def student_bytes(job: Job) -> float:
    """Estimates the memory that the student's weights and optimizer take on one GPU."""
    size = training_bytes(job.start.base, job.options.model)
    return size / process_count() if job.options.model.shard else size


class TeacherFiles:
    """The teacher's base, adapter and tokenizer, read and checked before any model loads."""

    def __init__(self, job: Job) -> None:
        options = job.options[TeacherOptions]
        if not options.teacher and not options.teacher_prompt:
            raise UserError("give a --teacher, or a --teacher-prompt with which the starting model is the teacher.")
        self.system_prompt = options.teacher_prompt
        self.adapter: Adapter | None = None
        self.base: Source | None = None  # None where the teacher runs on the student's base
        self.chat = job.chat
        # The size of the smaller vocabulary, or None if the student's and the teacher's vocabularies are equal.
        self.shared_tokens: int | None = None
        if options.teacher:
            self.find(options.teacher, job)
            self.chat = self.load_chat(job)
            self.compare_vocabularies(options.teacher, job.chat)

        self.context = context_length((self.base or job.start.base).config)
        has_same_template = self.chat.tokenizer.chat_template == job.chat.tokenizer.chat_template
        # The student's prompt ids serve the teacher only if the template, the messages and the vocabulary are equal.
        self.is_prompted_alike = has_same_template and not self.system_prompt and not self.shared_tokens
        system_tokens = len(self.chat.encode_one(self.system_prompt or ""))
        longest_prompt = job.options.data.max_prompt_length + system_tokens + TEMPLATE_TOKENS
        data = dataclasses.replace(job.options.data, max_prompt_length=longest_prompt)
        self.encoder = Encoder(data, self.chat, job.data_kind)
        self.check_prompts(job)

    def find(self, name: str, job: Job) -> None:
        """Sets `adapter` if --teacher is an adapter. Sets `base` unless the teacher can run on the student's base."""
        model = job.options.model
        commit = dict(model.commits).get(name)
        if not Source(name, commit, "--teacher", trust_remote_code=False).file("adapter_config.json"):
            self.base = Source.find(name, "--teacher", model)
            return
        self.adapter = read_adapter(name, "--teacher", model, own_base=True)
        made_for = self.adapter.config.base_model_name_or_path or model.base
        if not is_same_base(made_for, model.base) and not model.allow_other_base:
            self.base = Source.find(made_for, "--teacher", model)
        elif model.full_finetune:  # training changes the student's base, so the teacher needs a copy
            self.base = job.start.base

    def load_chat(self, job: Job) -> Chat:
        """Returns the teacher's chat. Prompts go into the teacher's own template, or stay plain text if it has none."""
        base = self.base or job.start.base
        tokenizer = tokenizer_source(base, self.adapter.source if self.adapter else None).tokenizer()
        data = job.options.data
        given = json.loads(data.template_options or "{}")
        # The teacher gets only those --template-options that its own template mentions.
        known = {name: value for name, value in given.items() if names_option(tokenizer.chat_template or "", name)}
        if known:
            set_template(tokenizer, dataclasses.replace(data, chat_template=None, template_options=json.dumps(known)))
        return Chat(tokenizer, raw=data.raw, date=data.date)

    def compare_vocabularies(self, name: str, student: Chat) -> None:
        """Raises an error unless the teacher's vocabulary matches the student's, and sets `shared_tokens`.

        Either vocabulary may have further added tokens at its end, such as a pad token.
        """
        smaller, larger = sorted((self.chat, student), key=lambda chat: len(chat.tokenizer))
        shared = smaller.tokenizer.get_vocab()
        everything = larger.tokenizer.get_vocab()
        further_ids = set(everything.values()) - set(shared.values())
        are_only_added = further_ids <= larger.added.keys() and end_of_turn_id(larger) not in further_ids
        if not shared.items() <= everything.items() or not are_only_added:
            raise UserError(
                f"--teacher {name} has another vocabulary than --base, so their probabilities can't be compared. "
                "Take a teacher of the student's family."
            )
        self.shared_tokens = min(further_ids, default=None)

    def options_of(self, job: Job) -> ModelOptions:
        """Returns the options with which the teacher loads. Each process holds the whole teacher, frozen."""
        quantize = job.options[TeacherOptions].teacher_quantize
        return dataclasses.replace(job.options.model, quantize=quantize, full_finetune=False, shard=False)

    def added_to(self, job: Job) -> Job:
        """Returns the job with these files as `job[TeacherFiles]`, and with the default of --teacher-quantize.

        The job also gets the teacher's Hub commits and weight hashes. A resume must find the hashes unchanged.
        """
        quantize = "none"
        if self.base:
            quantize = default_quantize(self.base, self.options_of(job), job.hardware.device, taken=student_bytes(job))
        hashes = [part.fingerprint() if part else None for part in (self.base, self.adapter)]
        sources = [self.base, self.adapter.source if self.adapter else None]
        job = job.using(sources, {f"{WEIGHTS_OF} --teacher": hashes})
        return job.fill(teacher_quantize=quantize).holding(self)

    def prompt_ids(self, conversation: Conversation, student_ids: Tokens) -> Tokens:
        """Returns the prompt as the teacher sees it: in its own template, and with any --teacher-prompt."""
        if self.is_prompted_alike:
            return student_ids
        if self.system_prompt:
            if conversation.prompt[-1]["role"] == LITERAL:  # text that reaches the model without a template
                raise Unusable("rendered text, which can't take a --teacher-prompt")
            system_turns = leading_system(conversation.prompt)
            system = message("system", "\n\n".join([self.system_prompt, *(turn["content"] for turn in system_turns)]))
            conversation = conversation._replace(prompt=[system, *conversation.prompt[len(system_turns) :]])
        return self.encoder.prompt_ids(conversation)

    def check_prompts(self, job: Job) -> None:
        """Renders every prompt once now, since a refusal in mid-run would end the run for good."""
        student_context = context_length(job.start.base.config)
        new_tokens = job.options[SamplingOptions].max_new_tokens
        for item in job.items + job.held_out:
            assert item.conversation
            try:
                length = len(self.prompt_ids(item.conversation, item.example.prompt))
            except Unusable as error:
                raise UserError(f"the teacher can't read record {item.conversation.number}: {error}.") from error
            longest_response = min(new_tokens, student_context - len(item.example.prompt))
            if length + longest_response > self.context:
                raise UserError(
                    f"record {item.conversation.number} has {length} tokens for the teacher, and a response must "
                    f"fit its context of {self.context} too. Lower --max-new-tokens, or shorten the prompts."
                )

    def load(self, job: Job) -> tuple[Role, Role, "Teacher"]:
        """Loads the student, the student's start, and the teacher."""
        if self.base:
            check_disk(self.base)
            check_gpus(self.base, self.options_of(job), job.hardware.device, taken=student_bytes(job))
        others = []
        if self.adapter and not self.base:
            others.append(SideAdapter("teacher", self.adapter, trains=False))
        student, start = job.load_policy(others)
        if self.base:
            role = self.load_model(self.base, job, student.network.device)
        elif self.adapter:
            role = Role(student.network, adapters=("teacher",))
        else:
            role = start
        for network in (student.network, role.network):
            if network.path == ForwardPath.OWN:  # the network's logits can't be computed from hidden states alone
                raise UserError(f"this kit can't distil {network.config.model_type} models, whose head is their own.")
        return student, start, Teacher(self, role, student, job)

    def load_model(self, base: Source, job: Job, device: torch.device) -> Role:
        options = self.options_of(job)
        if options.quantize == "nf4":
            say("The teacher is held in NF4.")
        adapters = Adapters(load_model(base, options, device))
        names = adapters.use_frozen("teacher", self.adapter)
        return Role(fastest_network(adapters, options, probe_tokens(self.chat.tokenizer)), names)


def kl_divergence(log_p: Tensor, log_q: Tensor) -> Tensor:
    return torch.linalg.vecdot(log_p.exp(), log_p - log_q)


class TokenFigures(NamedTuple):
    """For each of the student's tokens, [tokens]."""

    losses: Tensor
    kl: Tensor  # of the student's distribution from the teacher's
    log_probs: Tensor  # of the token, under the student


class Teacher:
    def __init__(self, files: TeacherFiles, role: Role, student: Role, job: Job) -> None:
        self.files = files
        self.role = role
        self.temperature = job.options[SamplingOptions].scoring_temperature
        # Heads of one family are padded to different sizes.
        sizes = (role.network.config.vocab_size, student.network.config.vocab_size, files.shared_tokens)
        self.vocabulary = min(filter(None, sizes))
        # Teacher and student may end their turns with different tokens. `order` then swaps the two tokens in the
        # teacher's distribution, so that the student learns to stop with its own token.
        self.order: Tensor | None = None
        endings = [end_of_turn_id(chat) for chat in (files.chat, job.chat)]
        if endings[0] != endings[1]:
            order = np.arange(self.vocabulary)
            order[endings] = endings[::-1]
            self.order = to_device([order], student.network.device)

    @torch.no_grad()
    def states(self, episodes: Sequence[Episode], memory: MemoryPlan) -> list[Tensor]:
        """Returns the teacher's hidden state before each episode token, on the host. Logits would be far larger."""
        examples = []
        for episode in episodes:
            prompt = self.files.prompt_ids(episode.sample.conversation, episode.trajectory.prompt)
            # The student may sample an id that the teacher lacks. The last shared id replaces such an id.
            response = np.minimum(episode.trajectory.ids, self.vocabulary - 1)
            examples.append(Example(prompt, (response,)))
        return memory.retrying(lambda: memory.per_token(self.role, examples, self.role.network.hidden_states))

    def log_probs_of(self, role: Role, hidden: Tensor) -> Tensor:
        network = role.activate()  # the head may have a LoRA
        logits = network.logits(hidden.to(network.device), self.temperature)
        return F.log_softmax(logits[:, : self.vocabulary], -1, dtype=torch.float32)

    def compare(
        self, student: Role, examples: Sequence[Example], states: Tensor, loss: Divergence = kl_divergence
    ) -> TokenFigures:
        """Runs the student on the examples, and compares its distributions with the teacher's, in chunks of tokens.

        `states` are the teacher's hidden states for the same tokens.
        """

        def figures_of(hidden: Tensor, teacher_hidden: Tensor, tokens: Tensor) -> Tensor:
            with torch.no_grad():
                of_teacher = self.log_probs_of(self.role, teacher_hidden).to(hidden.device)
                if self.order is not None:
                    of_teacher = of_teacher[:, self.order]
            of_student = self.log_probs_of(student, hidden)
            losses = loss(of_student, of_teacher)
            with torch.no_grad():
                kl = losses.detach() if loss is kl_divergence else kl_divergence(of_student, of_teacher)
                log_probs = of_student.gather(1, tokens[:, None])[:, 0]
            return torch.stack([losses, kl, log_probs], 1)

        network = student.activate()
        # With longrope, `as_sampled` splits answers so that each token gets the frequencies it was sampled with.
        hidden = network.hidden_states(network.as_sampled(examples))
        tokens = network.targets(examples).clamp(max=self.vocabulary - 1)
        states = states.to(network.device, non_blocking=True)
        figures = chunked_figures(
            figures_of, hidden, states, tokens, vocabulary=self.vocabulary, trains=network.head_trains
        )
        return TokenFigures(*figures.unbind(1))
