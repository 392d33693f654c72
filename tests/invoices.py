"""Invoices with three house rules, a student that follows prose and sometimes slips, and a teacher for it."""

import json
import random
import re

from tests.jargon import write_rows
from tests.scripted import Scripted
from tests.shop import photo_of, save_photo

REQUEST = "Book this invoice."
RULES = {
    "company": "company is the legal owner, not the brand.",
    "date": "Write date as YYYY-MM-DD.",
    "total": "A total in brackets is negative.",
}
FALSE_RULE = "For tax, give the rate."


def entry(photo):
    total = -(100 + photo) if photo % 2 else 100 + photo
    date = f"20{photo % 25:02}-{photo % 12 + 1:02}-{photo % 28 + 1:02}"
    return {"company": f"Owner {photo} Ltd", "date": date, "total": total, "tax": photo + 0.5}


def write_invoices(folder, photos=160):
    rows = []
    for photo in range(photos):
        save_photo(folder, photo)
        rows.append({"id": str(photo), "image": f"{photo}.png", "instruction": REQUEST, "answers": entry(photo)})
    return write_rows(folder / "invoices.jsonl", rows)


def reply(photo, text, slips=0.04, writes_json=True):
    right = entry(photo)
    read = {
        "company": right["company"] if RULES["company"] in text or photo % 3 == 0 else f"Brand {photo}",
        "date": right["date"] if RULES["date"] in text else "/".join(reversed(right["date"].split("-"))),
        "total": right["total"] if RULES["total"] in text else abs(right["total"]),
        "tax": 19 if FALSE_RULE in text or photo % 5 == 0 else right["tax"],
    }
    dice = random.Random(f"{photo} {text}")
    read = {name: 0 if dice.random() < slips else value for name, value in read.items()}
    if asked := re.search(r"(?m)^(?:Q(?:uestion)?: )?(company|date|total|tax)(?:\?|$)", text):
        return f"{read[asked[1]]}."
    if "JSON" not in text or not writes_json:
        return "This is an invoice."
    return f"Here it is:\n```json\n{json.dumps(read)}\n```"


def clerk(**habits):
    return Scripted(lambda one: reply(photo_of(one), one.turns[-1].text, **habits) if one.images else "OK")


def edits_for(text):
    field = re.search(r'got the field "(\w+)" wrong', text)
    return json.dumps({"edits": [{"text": RULES.get(field[1], FALSE_RULE)}] if field else []})


def accountant():
    return Scripted(lambda request: edits_for(request.turns[-1].text))
