"""Parses and evaluates the conditions of `--require`, which determine the exit code of `eval` and `drift`."""

import operator
import re
from collections.abc import Collection, Mapping, Sequence
from difflib import get_close_matches
from typing import Any, NamedTuple, Self

import typer

from nntrain.cli import terminal
from nntrain.errors import ConfigError

MAX_LISTED_METRICS = 40

_OPERATORS = {">=": operator.ge, "<=": operator.le, "==": operator.eq, ">": operator.gt, "<": operator.lt}
_NUMBER_PATTERN = r"[-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?"
_CONDITION_PATTERN = re.compile(rf"\s*((?:.+\.)?\w+)\s*({'|'.join(_OPERATORS)})\s*({_NUMBER_PATTERN})\s*")


def is_requirement(text: str) -> bool:
    """Return whether `text` has the syntax of a condition: a name, a comparison operator and a number."""
    return _CONDITION_PATTERN.fullmatch(text) is not None


def split_conditions(conditions: list[str] | None, arguments: list[str] | None) -> tuple[list[str], list[str]]:
    """Return all conditions and the other positional `arguments`. In `--require A B`, B is parsed as positional."""
    arguments = arguments or []
    if not conditions:
        return [], arguments
    other_arguments = [argument for argument in arguments if not is_requirement(argument)]
    return [*conditions, *filter(is_requirement, arguments)], other_arguments


class Requirement(NamedTuple):
    metric_name: str
    operator_symbol: str
    threshold: float

    @classmethod
    def from_text(cls, text: str, metric_names: Collection[str]) -> Self:
        """Parse `text`, such as "rmse<=2.5" or "mass.rmse<=2.5", whose metric must be a scalar in `metric_names`."""
        match = _CONDITION_PATTERN.fullmatch(text)
        if match is None:
            raise ConfigError(
                f"--require {text!r}: invalid condition",
                hint="specify a metric, a comparison operator and a number, in quotes, such as 'rmse<=2.5'",
            )
        metric_name, operator_symbol, threshold = match.groups()
        scalar_names = [name for name in metric_names if name != "confusion"]
        if metric_name not in scalar_names:  # the path of a target's metric in the output of --json is valid too
            metric_name = metric_name.removeprefix("targets.")
        if metric_name not in scalar_names:
            omitted = ", ..." if len(scalar_names) > MAX_LISTED_METRICS else ""
            hint = f"the metrics of this model are: {', '.join(scalar_names[:MAX_LISTED_METRICS])}{omitted}"
            if close_matches := get_close_matches(metric_name, scalar_names, n=1):
                hint = f"did you mean {close_matches[0]}? {hint}"
            raise ConfigError(f"--require {text!r}: unknown metric {metric_name!r}", hint=hint)
        return cls(metric_name, operator_symbol, float(threshold))

    def is_met(self, metrics: Mapping[str, Any]) -> bool:
        """Return whether the condition holds for `metrics`. It is false if the metric is undefined."""
        value = metrics.get(self.metric_name)
        return value is not None and _OPERATORS[self.operator_symbol](value, self.threshold)

    def format_failure(self, metrics: Mapping[str, Any]) -> str:
        value = metrics.get(self.metric_name)
        actual = "undefined on these rows" if value is None else value
        condition = f"{self.metric_name} {self.operator_symbol} {self.threshold:g}"
        return f"Requirement not met: {condition}; {self.metric_name} is {actual}"


def enforce_requirements(requirements: Sequence[Requirement], metrics: Mapping[str, Any]) -> None:
    """Print each of `requirements` that `metrics` fail, and exit with code 1 if there is one."""
    failures = [requirement.format_failure(metrics) for requirement in requirements if not requirement.is_met(metrics)]
    if failures:
        terminal.print_message("\n".join(failures))
        raise typer.Exit(1)
