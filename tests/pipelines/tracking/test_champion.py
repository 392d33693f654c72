"""When the alias moves. Each test has a task name, and so a prompt, of its own."""

import uuid

import pytest

from evaluate.errors import UserError
from optimize.experience import Experience, Source
from optimize.strategies.direct import Direct, Prompt
from pipelines.config.settings import MlflowSettings
from pipelines.tracking.lookup import load_experience
from pipelines.tracking.protocol import prompt_name
from pipelines.tracking.registry import register
from tests.commands import client_of
from tests.pipelines.tracking.test_tracking import tracker_of

PROVEN, UNPROVEN = {"incumbent": {"ci": [0.02, 0.3]}}, {"incumbent": {"ci": [-0.02, 0.3]}}


class Registry:
    def __init__(self, store):
        self.store, self.task = store, f"task{uuid.uuid4().hex[:8]}"
        self.experiment = self.task

    def experience(self, words, student="small", data="a"):
        strategy = Direct(prompt=Prompt(template=f"{words} {{instruction}}"))
        about = {"needs": (), "student": {"name": student}, "source": Source(data_hash=data)}
        return Experience(task=self.task, strategy=strategy, **about)

    def run(self, words, action="deploy", start=None, over=None, frame_over=None, synthetic=False, **about):
        verdict = {"action": action, "text": "A verdict.", "over": over or {}, "frame": {"over": frame_over or {}}}
        selected, frame = self.experience(words, **about), self.experience(f"frame of {words}", **about)
        with tracker_of(self.store, words, self.experiment) as tracker:
            return register(
                tracker, {"verdict": verdict, "synthetic": synthetic}, selected, frame, start and self.experience(start)
            )

    def champion(self):
        found = load_experience("champion", MlflowSettings(uri=self.store, experiment=self.experiment), self.task)
        return found.strategy.prompt.template.removesuffix(" {instruction}")


@pytest.fixture
def registry(workplace, store):
    return Registry(store)


def test_only_a_verdict_to_deploy_makes_a_champion_and_the_frame_s_is_the_frame(registry):
    assert "No version has the alias" in registry.run("kept", "keep")
    assert "No version has the alias" in registry.run("withheld", "withheld")
    with pytest.raises(UserError, match="no alias champion"):
        registry.champion()
    assert "The answer frame is version 3" in registry.run("learned", "deploy frame")
    assert registry.champion() == "frame of learned"


def test_a_champion_falls_only_to_what_beat_it_with_its_own_student(registry):
    registry.run("first")
    for words, options, why in [
        ("alone", {}, "start=champion"),
        ("from elsewhere", {"start": "other", "over": PROVEN}, "start=champion"),
        ("no better", {"start": "first", "over": UNPROVEN}, "not proven better"),
        ("framed", {"action": "deploy frame", "start": "first", "over": PROVEN, "frame_over": UNPROVEN}, "not proven"),
        ("trial", {"start": "first", "over": PROVEN, "student": "tiny"}, "its student is small"),
    ]:
        said = registry.run(words, **options)
        assert all(text in said for text in ("stays on version 1", why, "by hand")), said
    assert registry.champion() == "first"
    said = registry.run("better", start="first", over=PROVEN, data="b")
    assert "It beat version 1 on the same test rows, from data that has changed" in said
    assert registry.champion() == "better"


def test_a_resumed_run_adds_no_version_and_does_not_take_the_alias_back(registry):
    name, client = prompt_name(registry.task, registry.task), client_of(registry.store)
    registry.run("first")
    registry.run("second", start="first", over=PROVEN)
    client.set_prompt_alias(name, "champion", 1)
    assert "stays on version 1" in registry.run("second", start="first", over=PROVEN)
    assert (registry.champion(), len(client.search_prompt_versions(name))) == ("first", 2)


def test_a_champion_that_was_added_by_hand_stays(registry):
    name, client = prompt_name(registry.task, registry.task), client_of(registry.store)
    client.set_prompt_alias(name, "champion", client.register_prompt(name, "By hand").version)
    assert "stays on version 1: it could not be compared" in registry.run("learned")


def test_a_champion_belongs_to_one_experiment_and_never_comes_from_a_built_in_set(registry):
    assert "your own rows" in registry.run("demo", synthetic=True)
    registry.run("mugs")
    registry.experiment = f"{registry.task}-valves"
    registry.run("valves")
    assert registry.champion() == "valves"
    registry.experiment = registry.task
    assert registry.champion() == "mugs"
