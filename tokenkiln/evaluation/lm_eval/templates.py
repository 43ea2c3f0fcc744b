"""Run the templates and patterns in a user's own lm-eval task files under the limits for a user's expressions."""

from collections.abc import Callable, Iterable
from functools import partial
from types import SimpleNamespace
from typing import Any

from jinja2 import Environment
from jinja2.defaults import DEFAULT_FILTERS

from tokenkiln.core.limits import seconds_to_search, within_limits
from tokenkiln.core.sandbox import Sandbox


class _Permissive(Sandbox):
    def is_safe_attribute(self, obj: Any, attr: str, value: Any) -> bool:
        """Allow what lm-eval allows, such as `list.append`. A task file may run any Python code anyway."""
        return True


def own_templates(key: str, theirs: Environment) -> Callable[[str], SimpleNamespace]:
    """Return a stand-in for `from_string` of lm-eval's environment. lm-eval calls only `render` on the result."""
    added = {name: function for name, function in theirs.filters.items() if name not in DEFAULT_FILTERS}
    jinja = _Permissive(added, undefined=theirs.undefined, keep_trailing_newline=theirs.keep_trailing_newline)
    where = f"{key}.lm_eval_path: a task's template"

    def compile_template(source: str) -> SimpleNamespace:
        template = within_limits(where, jinja.from_string, source)
        return SimpleNamespace(render=lambda **document: within_limits(where, template.render, document))

    return compile_template


def limit_patterns(key: str, task: Any) -> None:
    """Limit the time of a task's filters and `regexes_to_ignore`. A Python function may be slow on purpose."""
    where = f"{key}.lm_eval_path: a task's"
    for listed, ensemble in zip(task.get_config("filter_list") or (), getattr(task, "_filters", ()), strict=False):
        for number, step in enumerate(listed["filter"]):
            if isinstance(step["function"], str) and step["function"] != "custom":
                ensemble.filters[number] = partial(_LimitedFilter, f"{where} filter_list", ensemble.filters[number])
    for listed in task.get_config("metric_list") or ():
        name = listed["metric"]
        if isinstance(name, str) and listed.get("regexes_to_ignore") and (metric := task._metric_fn_list.get(name)):
            task._metric_fn_list[name] = partial(_limited_metric, f"{where} regexes_to_ignore", metric)


class _LimitedFilter:
    def __init__(self, key: str, make_filter: Callable[[], Any]) -> None:
        self._key, self._make_filter = key, make_filter

    def apply(self, responses: Iterable[object], documents: list[object]) -> list[object]:
        given = list(responses)  # a filter may be lazy, and each must compute inside its own limit
        more = sum(seconds_to_search(str(each)) for each in given)
        return within_limits(self._key, lambda: list(self._make_filter().apply(given, documents)), more_seconds=more)


def _limited_metric(key: str, metric: Callable[..., object], *arguments: object, **options: Any) -> object:
    more = len(options.get("regexes_to_ignore", ())) * seconds_to_search(str(options))
    return within_limits(key, partial(metric, *arguments, **options), more_seconds=more)
