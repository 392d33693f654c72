"""A firm with a jargon of its own, and stand-in models for it.

The student is right when a request is plain, or when a line of its prompt explains the word. The teacher infers a
word's meaning from the photo and the right answer.
"""

import base64
import io
import json
import random
import re

from PIL import Image

from evaluate.data.dataset import DataSpec, load
from evaluate.tasks.vqa import Vqa
from tests.scripted import Scripted, completion, texts_of

MEANINGS = {"coat": "colour", "load": "pressure", "birth": "maker", "skin": "material", "bloom": "rust"}
VALUES = {
    "colour": "red green blue black white orange grey brown".split(),
    "pressure": [str(10 * number) for number in range(2, 12)],
    "maker": "acme bolton corva delmar elkin fenwick".split(),
    "material": "brass steel copper nylon bronze zinc".split(),
    "rust": ["yes", "no"],
    "cargo": "sand bricks timber gravel pipes".split(),
}
THINGS = ("valve", "pump", "tank", "far gauge")
FORMS = ("{word} {thing}", "{thing} {word}?", "gimme {word} re {thing}", "{thing}, {word} cheers")
SYSTEM = "You inspect plant rooms for Northgate. Reply as JSON with the fields answer and confidence."


def fact(photo, attribute):
    return random.Random(f"{photo} {attribute}").choice(VALUES[attribute])


def write_jargon(folder, photos=60, meanings=MEANINGS, first=0, plain_sense=True):
    """Each photo has three requests in jargon and a plain one. Some plain ones use "load" in its usual sense."""
    rows = []
    for photo in range(first, first + photos):
        Image.new("RGB", (8, 8), (photo, 0, 0)).save(folder / f"{photo}.png")
        rng = random.Random(photo)
        asked = [
            (rng.choice(FORMS).format(word=word, thing=rng.choice(THINGS)), meanings[word], True)
            for word in rng.sample(sorted(meanings), 3)
        ]
        attribute = rng.choice(sorted(meanings.values()))
        asked.append((f"What is the {attribute} of the {rng.choice(THINGS)}?", attribute, False))
        if plain_sense and photo % 4 == 0:
            asked.append(("Which load is on the truck?", "cargo", False))
        for number, (text, attribute, vague) in enumerate(asked):
            row = {"id": f"{photo}-{number}", "image": f"{photo}.png", "instruction": text, "ambiguous": vague}
            rows.append(row | {"answers": [fact(photo, attribute)]})
    return write_rows(folder / f"jargon-{first}.jsonl", rows)


def write_rows(file, rows):
    file.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return file


def as_log(file, openings=("no, I meant ", "sorry, ", "that's not it. ")):
    """The same requests without references or labels. Half of the jargon is corrected, and some plain ones go on."""
    rows = []
    for number, row in enumerate(map(json.loads, file.read_text().splitlines())):
        logged = {key: row[key] for key in ("id", "image", "instruction")}
        history = [{"role": "user", "content": row["instruction"]}, {"role": "assistant", "content": "Yes."}]
        if row["ambiguous"] and number % 2:
            word = next(word for word in MEANINGS if word in row["instruction"])
            thing = next(thing for thing in THINGS if thing in row["instruction"])
            said = f"{openings[number % len(openings)]}what is the {MEANINGS[word]} of the {thing}?"
            logged |= {"instruction": said, "history": history}
        elif not row["ambiguous"] and number % 3:
            logged |= {"instruction": "and the other one?", "history": history}
        rows.append(logged)
    return write_rows(file.with_name("log.jsonl"), rows)


def rows_of(file, task=None):
    return load(task or Vqa(), DataSpec(path=file), 0, file.parent).samples


def answer(photo, text, follows_prose=True):
    *_, asked = (line for line in text.splitlines() if not re.match(r"- |Notes|Answer|Give|A \(|$", line))
    if "Rewrite this request" in asked:
        return "What is it?"
    attribute = next((name for name in VALUES if re.search(rf"\b{name}\b", asked)), None)
    for line in re.findall(r"(?m)^- .*", text) if follows_prose else ():
        for word, meaning in re.findall(rf'"(\w+)[^"]*"[^"]*?"?[^"]*?\b({"|".join(VALUES)})\b', line):
            if re.search(rf"\b{word}\b", asked):
                attribute = attribute or meaning
    if attribute is None and "truck" in asked:
        attribute = "cargo"
    return fact(photo, attribute) if attribute else "yes"


def teach(photos, text):
    if "Merge related lessons" in text:
        lessons = [json.loads(line) for line in re.findall(r'(?m)^\{"id".*', text)]
        short = [f'"{one["when"][0]}" {next(name for name in VALUES if name in one["text"])}' for one in lessons]
        return json.dumps({"merges": [{"ids": [one["id"] for one in lessons], "text": "; ".join(short)}]})
    edits, filler = {}, set()
    cases = re.findall(r'Original request: "(.*)"\n(?:.*\n)*?Right answer: "(.*)"', text)
    for photo, (request, right) in zip(photos, cases, strict=False):
        words = re.findall(r"\w+", request.lower())
        filler |= {"gimme", "re", "cheers"} & set(words)
        word = next((one for one in words if one not in {*filler, *" ".join(THINGS).split()}), "")
        meaning = next((name for name in VALUES if fact(photo, name) == right), None)
        if meaning and len(words) < 6:
            lesson = {"text": f'"{word}" asks for the {meaning} of the thing.', "when": [word]}
            edits[word] = lesson | {"action": "add", "wording": f"What is the {meaning} of the {{rest}}?"}
    return json.dumps({"reason": "They use words of their own.", "filler": sorted(filler), "edits": [*edits.values()]})


def _photo(data):
    return Image.open(io.BytesIO(data)).getpixel((0, 0))[0]


def photos_of(request):
    return [_photo(image.read()) for image in request.images]


def student(follows_prose=True):
    def script(request):
        photos = photos_of(request)
        return answer(photos[-1], request.turns[-1].text, follows_prose) if photos else "What is it?"

    return Scripted(script, small=not follows_prose)


def teacher():
    return Scripted(lambda request: teach(photos_of(request), request.turns[-1].text))


def endpoint(as_json=False):
    """Both models behind one address. As JSON, the student states a confidence that is high where it understood."""

    def respond(body):
        parts = [part for one in body["messages"] if isinstance(one["content"], list) for part in one["content"]]
        photos = [
            _photo(base64.b64decode(part["image_url"]["url"].split(",")[1])) for part in parts if "image_url" in part
        ]
        text = texts_of(body)[-1]
        if re.search("list of lessons|Merge related", text):
            return 200, completion(teach(photos, text))
        said = answer(photos[-1], text) if photos else "OK"
        if as_json and photos:
            said = json.dumps({"answer": said, "confidence": 0.3 if said == "yes" else 0.9})
        return 200, completion(said)

    return respond
