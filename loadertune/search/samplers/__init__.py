"""The Optuna samplers that `--sampler` chooses between. base.py says how the study calls them."""

from loadertune.options import SamplerName
from loadertune.search.samplers.base import SettingsSampler
from loadertune.search.samplers.cost_model import CostModelSampler
from loadertune.search.samplers.grid import GridSampler
from loadertune.search.samplers.tpe import TpeSampler

SAMPLERS: dict[SamplerName, type[SettingsSampler]] = {
    "structured": CostModelSampler,
    "tpe": TpeSampler,
    "grid": GridSampler,
}
