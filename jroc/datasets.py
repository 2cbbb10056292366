"""Simulated data sets: the paper's scenarios, a mammography study, and a cohort with follow-up."""

from jroc.simulation.cohorts import cohort
from jroc.simulation.mammography import mammography, mammography_auc
from jroc.simulation.scenarios import SCENARIOS, Scenario, scenario

__all__ = ["SCENARIOS", "Scenario", "cohort", "mammography", "mammography_auc", "scenario"]
