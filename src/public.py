"""What a script may import. docs/recipes.md says what each name is for."""

from src.data.items import Item
from src.data.layouts import DataKind
from src.devices import Hardware, gather, process_count
from src.errors import UserError, say
from src.flags import COUNT, NON_NEGATIVE, POSITIVE, SHARE, SWITCH, bounded, flag, spelled
from src.model.memory import MemoryPlan
from src.model.network import Scores
from src.model.roles import Role, make_head
from src.options import Options
from src.output.verdict import Finding
from src.parsing import Recipe
from src.recipe.command import execute, open_run
from src.recipe.critics import RoleFiles, Roles, ValueOptions
from src.recipe.finishing import Outcome, finish
from src.recipe.held_out_kl import held_out_kl
from src.recipe.job import Job
from src.recipe.probes import Probes, token_predictions
from src.recipe.reinforcement import RL_GROUPS, RL_HELPS, RL_WITHOUT, RolloutLoop, read_rewards, read_rl_job
from src.recipe.scoring import (
    PackedScorer,
    Pairs,
    Scorer,
    answer_log_probs,
    answer_predictions,
    mean_chosen_length,
    pair_table,
)
from src.recipe.supervised import ItemBatch, Lengths, evaluate_loss, own_micro_batches, read_supervised_job
from src.recipe.teachers import Teacher, TeacherFiles, TeacherOptions, kl_divergence
from src.recipe.update import Critic, MicroBatch, PolicyUpdate, Targets, TrainingSample, policy_loss
from src.rollout.classifiers import REWARD_NOTES
from src.rollout.episodes import Episode
from src.rollout.sampling import SamplingOptions
from src.sequences import Example, mean_of_known
from src.training.evaluation import Evaluation, Watch
from src.training.optimizer import Optimizer
from src.training.run import Run
from src.training.step_size import StepLimit
from src.training.tally import Tally

__all__ = [
    "COUNT",
    "NON_NEGATIVE",
    "POSITIVE",
    "REWARD_NOTES",
    "RL_GROUPS",
    "RL_HELPS",
    "RL_WITHOUT",
    "SHARE",
    "SWITCH",
    "Critic",
    "DataKind",
    "Episode",
    "Evaluation",
    "Example",
    "Finding",
    "Hardware",
    "Item",
    "ItemBatch",
    "Job",
    "Lengths",
    "MemoryPlan",
    "MicroBatch",
    "Optimizer",
    "Options",
    "Outcome",
    "PackedScorer",
    "Pairs",
    "PolicyUpdate",
    "Probes",
    "Recipe",
    "Role",
    "RoleFiles",
    "Roles",
    "RolloutLoop",
    "Run",
    "SamplingOptions",
    "Scorer",
    "Scores",
    "StepLimit",
    "Tally",
    "Targets",
    "Teacher",
    "TeacherFiles",
    "TeacherOptions",
    "TrainingSample",
    "UserError",
    "ValueOptions",
    "Watch",
    "answer_log_probs",
    "answer_predictions",
    "bounded",
    "evaluate_loss",
    "execute",
    "finish",
    "flag",
    "gather",
    "held_out_kl",
    "kl_divergence",
    "make_head",
    "mean_chosen_length",
    "mean_of_known",
    "open_run",
    "own_micro_batches",
    "pair_table",
    "policy_loss",
    "process_count",
    "read_rewards",
    "read_rl_job",
    "read_supervised_job",
    "say",
    "spelled",
    "token_predictions",
]
