"""The `serve` command."""

import logging
from typing import Any

from pydantic import Field

from evaluate.errors import UserError
from evaluate.models import HostedModel, LocalModel, Model
from optimize.experience import Experience
from optimize.strategies.composed import lessons_in
from optimize.strategies.direct import Plain
from optimize.strategies.parts.lessons import WAYS
from pipelines.config.command import command
from pipelines.config.compose import Config, build
from pipelines.config.settings import Folder, MlflowSettings, Section, disambiguator_for, student_for
from pipelines.proxy import app
from pipelines.proxy.access import Access
from pipelines.proxy.app import Proxy, make_app
from pipelines.proxy.capture import Capture
from pipelines.proxy.student import InProcess, Student
from pipelines.proxy.upstream import Upstream
from pipelines.report.terminal import show_facts
from pipelines.tracking.lookup import load_experience

log = logging.getLogger("pipelines")
_TASK = "vqa"


class Limits(Section):
    body_mb: float = Field(gt=0)
    requests: int = Field(ge=1)
    reply_tokens: int = Field(ge=1)


class ServeSettings(Section):
    experience: str | None
    student: dict[str, Any]
    disambiguator: Any = None
    host: str = Field(min_length=1)
    port: int = Field(ge=0, le=65535)
    key_env: str | None = Field(pattern=r"^[A-Za-z_][A-Za-z0-9_]*$")
    pass_keys: bool
    capture: Folder | None
    limits: Limits
    mlflow: MlflowSettings


def serve(config: Config) -> None:
    """Apply an experience to the requests of an application that calls an OpenAI-compatible endpoint.

    visual-o1 serve experience=experience.json
    visual-o1 serve experience=champion student=vllm student.name=my-model port=8100
    visual-o1 serve student=openai student.name=gpt-6.2-sol capture=traffic.jsonl
    """
    settings = config.checked(ServeSettings)
    proxy, model = make_proxy(settings, config)
    with app.listen(settings.host, settings.port) as listener:
        for one in (model, getattr(proxy.disambiguator, "model", None)):
            if isinstance(one, LocalModel):
                one.engine()  # loads the weights now, and not on the first request
        _show_what_is_served(settings, proxy, model, app.base_url(listener))
        app.run(make_app(proxy), listener)


def _show_what_is_served(settings: ServeSettings, proxy: Proxy, model: Model, base_url: str) -> None:
    facts = {
        "base_url": base_url,
        "student": model.label if isinstance(model, HostedModel) else proxy.student.info().name,
        "experience": settings.experience or "none, so every request passes through",
        "capture": str(settings.capture or "off"),
    }
    if proxy.disambiguator:
        facts["disambiguator"] = proxy.disambiguator.info().name
    show_facts("Serving", facts)
    part = lessons_in(proxy.strategy) if isinstance(proxy.strategy, Plain) else None
    if part:
        show_facts(f"Lessons, {WAYS[part.way]}", {lesson.id: lesson.text for lesson in part.lessons})


def make_proxy(settings: ServeSettings, config: Config) -> tuple[Proxy, Model]:
    """Returns the proxy and its student's model, with all checked that can be. It loads and calls nothing."""
    access = Access.of(settings.host, settings.key_env, settings.pass_keys)
    experience = _experience(settings)
    # It gets no cache_dir, where a local model would keep what it sees of each photo.
    model = build("student", student_for(experience, config))
    student = _student(model, settings, config)
    if experience:
        experience.check(student.info())
    second_model = _second_model(experience, settings)
    capture = Capture(settings.capture) if settings.capture else None
    strategy = experience.strategy if experience else None
    body_bytes = round(settings.limits.body_mb * 1e6)
    return Proxy(student, strategy, access, capture, body_bytes, settings.limits.requests, second_model), model


def _experience(settings: ServeSettings) -> Experience | None:
    if not settings.experience:
        return None
    experience = load_experience(settings.experience, settings.mlflow, _TASK)
    if experience.task != _TASK:
        remedy = "Use one for task=vqa, or call Experience.answer in Python."
        raise UserError(f"{settings.experience} was learned for task={experience.task}, and serve is for vqa. {remedy}")
    return experience


def _second_model(experience: Experience | None, settings: ServeSettings) -> Student | None:
    model = build("disambiguator", disambiguator_for(experience, settings.disambiguator))
    if not (model and experience):
        return None
    experience.check(model.info(), "disambiguator")
    if type(model) is HostedModel:
        # It always has a key of its own, since a client's key is meant for the student's service.
        return Upstream(model, pass_keys=False, is_second=True)
    return InProcess(model, settings.limits.reply_tokens)


def _student(model: Model, settings: ServeSettings, config: Config) -> Student:
    """A subclass of `HostedModel` may send in a way of its own, so it is called as any other model is."""
    if type(model) is HostedModel:
        if "student.retries" in config.given:
            log.warning("student.retries has no effect here: the application's client retries.")
        concurrency = model.concurrency if "student.concurrency" in config.given else 0
        try:
            return Upstream(model, settings.pass_keys, concurrency, scales="student.image_size" in config.given)
        except UserError as error:
            raise UserError(f"{error} Or set pass_keys=true, to send each client's own key.") from None
    if settings.pass_keys:
        raise UserError("pass_keys needs a student behind an endpoint, which checks the keys. Set key_env instead.")
    return InProcess(model, settings.limits.reply_tokens)


main = command("serve", serve)
if __name__ == "__main__":
    main()
