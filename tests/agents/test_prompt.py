"""A prompt keeps the user's data apart from the wording around it."""

from flowgraph.agents.prompt import Prompt, Worded
from flowgraph.steps.ancestry import Section


def test_what_is_given_is_the_values_themselves_and_renders_nothing():
    unshowable = object()
    prompt = Prompt([Section("output", "load", unshowable, 2), Section("team", "team", Worded(["a"], lambda: 1 / 0))])
    assert prompt.given == [("load#2", unshowable), ("team", ["a"])]


def test_a_later_turn_starts_with_the_parts_of_the_history_before():
    history = [{"role": "user", "content": "hi"}, {"role": "assistant", "content": "hello"}]

    def prompt(messages):
        return Prompt([Section("conversation", "conversation", messages), Section("task", "task", "more")])

    earlier, later = prompt(history), prompt(history * 2)
    assert earlier.text == "<conversation>\nuser: hi\n\nassistant: hello\n</conversation>\n\n<task>\nmore\n</task>"
    shared = earlier.parts.index("hello") + 1
    assert later.parts[:shared] == earlier.parts[:shared]
