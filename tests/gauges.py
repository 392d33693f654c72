"""An application whose users comment on its replies, and stand-ins for its model, a teacher and a judge."""

import json
import random
import re

from tests.scripted import Scripted, completion, texts_of
from tests.shop import save_photo

SHORT = "Keep a reply to one sentence."
RED = '"gauge" means the red gauge.'
COMMENTS = {
    "long": ["too long", "Way too wordy!", "please be brief"],
    "red": ["we always mean the red gauge", "wrong one, we use the red dial"],
}
REQUESTS = {"long": "Is the pipe rusty?", "red": "Read the gauge.", "good": "How many valves are there?"}
_RAMBLING = " Let me explain this at length."


def reply(text):
    if "Read the" in text:
        return "The red one shows 4 bar." if "red gauge" in text else "The blue one shows 9 bar."
    if "rusty" in text:
        return "Yes." if SHORT in text else f"Yes.{_RAMBLING}"
    return "Two."


def teaching(text):
    """The teacher's and the judge's reply to one of our prompts, or None for any other text."""
    if "Group those that ask" in text:
        listed = [(int(number), json.loads(said)) for number, said in re.findall(r'(?m)^(\d+)\. (".*")$', text)]
        return json.dumps({"groups": [[n for n, said in listed if said in alike] for alike in COMMENTS.values()]})
    if "list of lessons" in text:
        is_about_length = any(comment in text for comment in COMMENTS["long"])
        return json.dumps({"edits": [{"text": SHORT} if is_about_length else {"text": RED, "when": ["gauge"]}]})
    if "Reply yes or no" in text:
        new = re.search(r"(?m)^(?:New reply|Answer): (.*)", text)[1]
        return "no" if _RAMBLING in new or "blue" in new else "yes"
    return None


def model():
    return Scripted(lambda request: teaching(request.turns[-1].text) or reply(request.turns[-1].text))


def respond(body):
    text = texts_of(body)[-1]
    return 200, completion(teaching(text) or reply(text))


def traffic(folder, commented, good):
    """Rows with their logged reply, and what a user said of it."""
    rows = []
    for photo, kind in enumerate([*(["long", "red"] * commented)[:commented], *["good"] * good]):
        save_photo(folder, photo)
        row = {"image": f"{photo}.png", "instruction": REQUESTS[kind], "logged_reply": reply(REQUESTS[kind])}
        comment = random.Random(photo).choice(COMMENTS.get(kind, [""]))
        rows.append(row | {"rating": "down" if comment else "up", "feedback": comment, "user": f"user{photo % 7}"})
    return rows
