"""A function with some of its arguments bound, and the model for each choice of its options."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from relayish import limits
from relayish.diagnostics import Error, Label, caller_span, error
from relayish.driver import checked
from relayish.driver.checked import Checked
from relayish.driver.model import Model, is_option, is_type
from relayish.ir.data import record_items
from relayish.ir.linker import option_key
from relayish.ir.module import definition_of
from relayish.ir.outside import Outside, snapshot

MOST_MODELS = 64


class Binding:
    """What the function names is read now. What only a call's own options name, such as the globals
    of a function that is passed to it, is as it stands at that call."""

    @limits.reporting_memory("to hold this model's weights")
    def __init__(
        self,
        function: Any,
        params: Mapping[str, Any] | None = None,
        lenient: bool = False,
        cached: bool = False,
    ) -> None:
        """`lenient` and `cached` are as for `Model`."""
        self.definition = definition = definition_of(function)
        self._site, self._lenient, self._cached = caller_span(), lenient, cached
        named = {} if params is None else record_items(params)
        if named is None and hasattr(params, "keys"):
            named = {key: params[key] for key in params.keys()}  # type: ignore[index,union-attr]
        if named is None:
            raise error("bad-argument", "`params` maps parameter names to values")
        self.params = snapshot(definition.parameters.bind((), named, partial=True))
        self.parameters = definition.parameters.without(self.params)
        self._outside = Outside()
        self._defaults = self._outside.lookup(
            self, "", lambda: dict(definition.parameters.defaults)
        )
        options = self._options({})
        self._usual, self.plain = option_key(options), self._made(options, {}, self._outside)
        self.others: dict[Hashable, Model] = {}
        """The least recently used first."""
        if not lenient:
            self._outside.pin()

    def _options(self, given: Mapping[str, Any]) -> dict[str, Any]:
        everything = {**self.params, **given}
        options = {k: v for k, v in self._defaults.items() if k not in everything}
        options |= {k: v for k, v in everything.items() if is_option(self.definition, k, v)}
        return dict(sorted(options.items()))

    def _made(self, options: dict[str, Any], given: Mapping[str, Any], outside: Outside) -> Model:
        weights = {k: v for k, v in self.params.items() if k not in options}
        options = outside.lookup(options, "", options.copy)
        try:
            return Model(
                self.definition, options, weights, self._site, self._lenient, outside, self._cached
            )
        except Error as failure:
            raise self._blame(failure, {**self.params, **given}) from None

    def _blame(self, failure: Error, given: Mapping[str, Any]) -> Error:
        """None or a string is an option, unless the model turns out to compute with it."""
        parameters = self.definition.parameters
        for name, value in given.items():
            declared = name in parameters.keyword_only or name in parameters.defaults
            if (value is None or isinstance(value, str)) and not declared:
                used = [Label(failure.diagnostics[0].labels[0].span, "it fails here")]
                message = f"argument `{name}`: this model cannot take {value!r}"
                return error("bad-argument", message, also=used)
        return failure

    def bind(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[Model, list[Any]]:
        """The model for a call's options, and its other arguments in order."""
        given = self.parameters.bind(args, kwargs)
        options, model = self._options(given), self.plain
        if (key := option_key(options)) != self._usual:
            known = self.others.pop(key, None)
            if known is None or not known.outside.unchanged():
                known = self._made(options, given, Outside(self._outside))
            self.others[key] = model = known
            if len(self.others) > MOST_MODELS:
                del self.others[next(iter(self.others))]
        inputs = (given[name] for name in model.inputs)
        return model, [x.type if isinstance(x, _Hidden) else x for x in inputs]

    def bind_types(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[Model, list[Any]]:
        """`bind`, where annotations may stand for values."""

        def hidden(value: Any) -> Any:
            return _Hidden(value) if is_type(value) else value

        return self.bind([*map(hidden, args)], {k: hidden(v) for k, v in kwargs.items()})

    def check(
        self, args: Sequence[Any], kwargs: Mapping[str, Any] | None = None, general: bool = False
    ) -> Checked:
        """With `general`, each size stays open that can."""
        order = checked.GENERAL if general else checked.EXACT
        return checked.check(*self.bind_types(args, kwargs or {}), order)

    def in_general(self) -> Checked:
        return Checked(self.plain, self.plain.general)


@dataclass
class _Hidden:
    """Keeps a type such as `int` from being taken for a dtype option."""

    type: Any
