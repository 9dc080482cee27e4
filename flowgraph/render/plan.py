"""A lead's plan, drawn phase by phase."""

from functools import partial
from typing import TYPE_CHECKING, Self

from pydantic import PrivateAttr

from flowgraph.blocks.plan import PlanRecord
from flowgraph.blocks.plan_data import Plan, PlanStep
from flowgraph.compiler.graph import Body
from flowgraph.render.drawable import DrawableFlow

if TYPE_CHECKING:
    from flowgraph.render.picture import Picture


class DrawablePlan(Plan, DrawableFlow):
    """A `Plan` that also knows how it was compiled."""

    _body: Body = PrivateAttr()

    @classmethod
    def of(cls, record: PlanRecord) -> Self:
        plan = cls.model_construct(record.plan.model_fields_set, **dict(record.plan))
        plan._body = record.body
        return plan

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Plan) and dict(self) == dict(other)

    def __reduce_ex__(self, protocol: object) -> tuple[object, ...]:
        return Plan.model_validate, (self.model_dump(),)  # the compiled steps hold models, which do not pickle

    def __deepcopy__(self, memo: object = None) -> Self:
        return self.of(PlanRecord(Plan.model_validate(self.model_dump()), self._body, ""))

    @property
    def drawn_body(self) -> Body:
        return self._body

    def _picture(self, fold: bool, direction: str, waits: bool) -> "Picture":
        from flowgraph.render.compose import compose
        from flowgraph.render.outline import Arm, Inside, Part, outline_of

        if waits:  # waits cross phases, so this is the flow that the plan was compiled to
            return compose(outline_of(self._body, waits=True), fold, direction)
        phases: list[Part] = []
        for number, phase in enumerate(self.phases, 1):
            steps = [Part(step.id, "agent", notes=_notes(step), many=bool(step.for_each)) for step in phase.steps]
            name = f"{number}. {phase.title}"
            phases.append(Part(name, name, parents=phases[-1:], inside=partial(Inside, [Arm(steps)])))
        return compose(phases, fold, direction)


def _notes(step: PlanStep) -> list[str]:
    return [f"by {step.agent}", *[f"for each of {step.for_each}"] * bool(step.for_each), f"“{step.prompt}”"]
