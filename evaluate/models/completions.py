"""What an endpoint's response means: a reply without its thoughts, a failure of one request, or an error for all.

The services agree on neither statuses nor shapes, so an error's words decide.
"""

import json
import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from typing import Any

from evaluate.errors import UserError
from evaluate.models.protocol import Failure, Reply, Request, Result, Usage
from evaluate.replies import field_logprobs, json_object

OUT_OF_ROOM = (
    "the reply was cut off while the model was thinking; raise its reasoning_tokens (to 4096 or more), or turn "
    "thinking down with reasoning_effort=none or low"
)
NO_LOGPROBS = "the endpoint gives no log-probabilities; search.portable=true learns an experience that needs none"

_SHORT_KEY = 12
_NOT_WORDS = frozenset({"input", "flagged_input", "ctx", "url", "links", "@type", "object", "user_id", "request_id"})
"""Keys that echo the request, or say nothing of the cause."""

_BAD_KEY = r"valid api.key|api.key.(not valid|invalid|expired)|incorrect api key|missing.*authorization"
_NO_QUOTA = r"insufficient_quota|credit balance|billing.hard.limit|api usage limits|PerDay|models-per-day"
_NO_MODEL = r"model_not_found|invalid.model\b|not a valid model|model name format|model \S+ not found"
_FLAGGED_AS_403 = r"moderation|flagged|request blocked(:| by)"
_FILTERED = (
    r"content.(filter|policy|management)|ResponsibleAI|moderation.blocked|flagged|safety system|invalid_prompt"
    r"|data_inspection_failed"
)
_OVERFLOW = (
    r"context.(length|window|size)|maximum (model|prompt) length|max_model_len|too many tokens|too long"
    r"|input token count|too large (to process|for)|reduce the length"
)
_TOO_MANY_IMAGES = (
    r"at most [1-9]\d* image|supports? (only )?(one|a single|up to \d+) image|too many images|images exceeds"
)
_NO_IMAGES = (
    r"at most 0 image|not a multi-?modal|not support (image|vision|multi-?modal)|that support image input"
    r"|image(s|_url| input)? (is|are) (not|only) (supported|enabled)|missing data required for image input"
)
_UNWANTED = (
    r"unsupported|unknown|unrecogni[sz]ed|unexpected|deprecated|forbidden|mandatory|cannot|invalid\b"
    r"|n[o']t (be )?(support|permit|allow|enabled|accept|available)|only|must be"
)
_TAG = "(?:seed:)?(?:think|thinking|thought|reasoning)"
_OPENS = rf"<{_TAG}>|\[THINK\]|◁think▷|<\|channel>thought|<\|channel\|>analysis"
_CLOSES = rf"</{_TAG}>|\[/THINK\]|◁/think▷|<channel\|>|<\|channel\|>final<\|message\|>"
_END_OF_TURN = re.compile(
    r"(?:<\|(?:im_end|endoftext|end_of_text|eot_id|end|return|user)\|>|<\uff5cend\u2581of\u2581sentence\uff5c>"
    r"|<end_of_(?:turn|utterance)>|<turn\|>|<eos>)(?![ ,.:;)\]\"'`])"
)
"""Before a space or a mark, the reply only mentions the token."""
_BOX = re.compile(r"<\|(?:begin|end)_of_box\|>")
_FINISH_CUT_OFF = ("length", "model_length", "max_tokens", "model_context_window_exceeded")
_FINISH_BROKEN = ("error", "abort", "network_error", "insufficient_system_resource")
_FINISH_FILTERED = r"content_filter|refusal|safety|recitation|prohibited_content|blocklist|spii|sensitive|guardrail"


def read_error(status: int, body: str, model: str) -> Failure:
    """The failure of one request. Raises `UserError` when no request can succeed. Both keep the service's words."""
    try:
        words = "; ".join(dict.fromkeys(_texts_in(json.loads(body)))) or body
    except ValueError:  # a proxy's page
        words = body
    said = f"status {status}: {excerpt(words)}"

    def says(pattern: str) -> bool:
        return re.search(pattern, words, re.IGNORECASE) is not None

    is_busy = status in (408, 409, 429) or status >= 500
    if status == 401 or (status in (400, 403) and says(_BAD_KEY)):
        said = re.sub(r"\S*\*{3,}\S*", "[key]", said)  # it may quote both ends of the key
        raise UserError(f"{model} refused the key ({said}). Set api_key_env to the variable that holds it.")
    if status == 402 or (status < 500 and says(_NO_QUOTA)):
        raise UserError(f"{model} has no quota left ({said}). Add credit or wait, then run the same command to resume.")
    is_flagged = '"flagged_input"' in body or (says(_FLAGGED_AS_403) and not says("your (account|organi[sz]ation)"))
    if status == 403 and is_flagged:
        return Failure("refused", said)
    if says("PROHIBITED_CONTENT") or (status != 403 and not is_busy and says(_FILTERED)):
        return Failure("refused", said)
    if says(_NO_IMAGES):
        return Failure("unsupported", f"{said}; serve a model that takes images, or set images=false for a teacher")
    if says(_TOO_MANY_IMAGES):
        return Failure("unsupported", f"{said}; let the server take more images (vLLM: --limit-mm-per-prompt)")
    if not is_busy and says("logprobs"):
        return Failure("unsupported", f"{said}; {NO_LOGPROBS}")
    if status == 403 or says("location is not supported"):
        raise UserError(f"{model} denies access ({said}). Check what the key's account may use, or name another model.")
    if status in (404, 405, 410) or (not is_busy and says(_NO_MODEL)):
        raise UserError(f"{model} was not found ({said}). Check the model's name, and that base_url ends in /v1.")
    if status == 400 and says(r"only for api.version|api.version.*not supported|unsupported api.version"):
        raise UserError(f"{model} needs another api_version ({said}). Set it, or end base_url in /openai/v1.")
    if says("output limit was reached"):
        return Failure("malformed", f"{OUT_OF_ROOM} ({said})")
    can_overflow = not is_busy or status == 500  # as llama.cpp and Ollama report it
    if status == 413 or (can_overflow and says(_OVERFLOW)) or says("request too large for"):
        remedy = "give the server a longer context, or lower image_size or reasoning_tokens"
        return Failure("context", f"{said}; {remedy}")
    if is_busy and not says("unsupported param"):
        return Failure("unavailable", said)
    return Failure("rejected", said)


def rejected_parameter(failure: Failure, optional: Collection[str]) -> str | None:
    """The first of these parameters that the service objects to, if it objects to any."""
    if failure.kind != "rejected" or not re.search(_UNWANTED, failure.message, re.IGNORECASE):
        return None
    named = [word for word in re.findall(r"\w+", failure.message.lower()) if word in optional]
    if "max_tokens" in named and not re.search("max_completion_tokens|nsupported param", failure.message):
        return None  # the objection is to the number, and a request is never sent without a limit
    if named:
        return str(named[0])
    if "reasoning_effort" in optional and re.search("reasoning|think", failure.message, re.IGNORECASE):
        return "reasoning_effort"  # which most services know by a name of their own
    return None


def excerpt(text: str) -> str:
    return " ".join(text.split())[:500]


def _texts_in(value: Any) -> Iterator[str]:
    if isinstance(value, str) and value:
        yield value
    elif isinstance(value, list):
        for item in value:
            yield from _texts_in(item)
    elif isinstance(value, dict):
        for key in sorted(value.keys() - _NOT_WORDS, key=lambda key: (key not in ("error", "message"), key)):
            yield from _texts_in(value[key])


def without_key(body: str, key: str, is_error: bool) -> str:
    """Also where JSON or an address has escaped it.

    A server that needs no key is given a short word, which an answer may well hold. That is hidden only in an error,
    or after "Bearer".
    """
    if not key or (body.find(max(re.split(r"[^A-Za-z0-9]", key), key=len)) < 0 and "\\u00" not in body):
        return body
    spelled = "".join(
        rf"(?:\\{{0,{3 * (not one.isalnum())}}}{re.escape(one)}|(?i:\\{{1,2}}u00{ord(one):02x}|%{ord(one):02x}))"
        for one in key
    )
    if len(key) < _SHORT_KEY:
        is_word = key.isalpha() or key.isdigit()
        is_error = is_error or bool(re.search(r'"error": *["{]', body))
        before = r"(?<=Bearer )" if is_word and not is_error else r"(?:(?<![\w\\])|(?<=\\[nrt]))"
        spelled = rf"{before}{spelled}(?!\w)"
    return re.sub(spelled, "[key]", body)


def without_thoughts(text: str) -> tuple[str, str]:
    """The thoughts, and the rest. They open a reply, or its chat template has opened them; other tags are text."""
    opening, closing = re.search(_OPENS, text), re.search(_CLOSES, text)
    if opening and not text[: opening.start()].strip():
        return (text[opening.end() : closing.start()], text[closing.end() :]) if closing else (text, "")
    if closing and not (opening and opening.start() < closing.start()) and not text.lstrip().startswith(("{", "```")):
        return text[: closing.start()], text[closing.end() :]
    return "", text


def answer_logprob(
    tokens: Sequence[tuple[str, float]], thoughts: str, answer: str, stops: Sequence[str]
) -> float | None:
    """The sum over the tokens of the answer, with the one that ends it. None if they cannot be told from thoughts.

    `tokens` are pairs of a text and a log-probability. Most servers list the thoughts' tokens too, even where they
    give the thoughts in a field of their own.
    """
    written = "".join(text for text, _ in tokens)
    first = max((closing.end() for closing in re.finditer(_CLOSES, written) if thoughts), default=0)
    if first:
        first = len(written) - len(written[first:].lstrip())
    elif thoughts and written.strip() != answer:
        if answer in written:  # the closing tag is a special token, listed without its text
            first = written.rindex(answer)
        elif thoughts[:20] in written:
            return None
    opening = len(written) - len(written[first:].lstrip())
    endings = [written.index(stop, opening) for stop in stops if stop in written[opening:]]
    if end_of_turn := _END_OF_TURN.search(written, opening):
        endings.append(end_of_turn.start())
    last, position, total = min(endings, default=len(written)), 0, 0.0
    for text, logprob in tokens:
        is_thought = first > 0 and position + len(text) <= first
        if not is_thought and position <= last:
            total += logprob
        position += len(text)
    return total


def read_completion(body: str, request: Request, model: str = "The model", reasoning_tokens: int = 0) -> Result:
    """`reasoning_tokens` is the room that the request gave to thoughts. An error in the body is read as any other."""
    try:
        completion = json.loads(body)
        if isinstance(completion, list):  # as Gemini sends it
            (completion,) = completion
        counts = completion.get("usage") or {}
        usage, thought_tokens = _read_usage(counts)
        choice = (completion.get("choices") or [{}])[0]
        if error := completion.get("error") or choice.get("error"):
            return replace(read_error_in_body(error, model), usage=usage)
        if not completion.get("choices"):
            return Failure("malformed" if counts else "unavailable", f"no choices in: {excerpt(body)}", usage)
        result = replace(_read_choice(choice, request, thought_tokens, reasoning_tokens), usage=usage)
        served_by = " ".join(filter(None, map(completion.get, ("model", "system_fingerprint"))))
        return replace(result, served_by=served_by) if isinstance(result, Reply) else result
    except (ValueError, TypeError, AttributeError, LookupError):  # a proxy's page: the model never saw the request
        return Failure("unavailable", f"the response is not a chat completion; check base_url: {excerpt(body)}")


def _read_usage(counts: dict[str, Any]) -> tuple[Usage, int]:
    """Returns what is billed, and how many of the reply's tokens were thoughts."""
    prompt = int(counts.get("prompt_tokens") or 0)
    reply = int(counts.get("completion_tokens") or 0)
    total = int(counts.get("total_tokens") or 0)
    listed_thoughts = (counts.get("completion_tokens_details") or {}).get("reasoning_tokens") or 0
    thoughts = max(listed_thoughts, total - prompt - reply)  # Gemini counts them in the total alone
    details = counts.get("prompt_tokens_details") or {}
    usage = Usage(
        prompt_tokens=prompt,
        completion_tokens=max(reply, total - prompt, thoughts),
        cached_tokens=int(details.get("cached_tokens") or 0),
        cache_write_tokens=int(details.get("cache_write_tokens") or 0),
    )
    return usage, thoughts


def _read_choice(choice: dict[str, Any], request: Request, thought_tokens: int, room: int) -> Result:
    message, finish = choice.get("message") or {}, (choice.get("finish_reason") or "").lower()
    if not isinstance(content := message.get("content"), str | list | None):
        raise TypeError("the content is no text")
    parts: list[Any] = content if isinstance(content, list) else [content or ""]
    parts = [{"text": part} if isinstance(part, str) else part for part in parts]
    reasons = ", ".join(dict.fromkeys(filter(None, map(choice.get, ("finish_reason", "native_finish_reason")))))
    if refusal := message.get("refusal") or "".join(part.get("refusal") or "" for part in parts):
        return Failure("refused", excerpt(refusal))
    if re.search(_FINISH_FILTERED, reasons, re.IGNORECASE):
        return Failure("refused", f"the content filter stopped the reply ({reasons})")
    if finish in _FINISH_BROKEN:
        return Failure("unavailable", f"the provider broke off the reply ({reasons})")
    if not reasons and not content:  # as Ollama does when its runner dies
        return Failure("unavailable", "the reply has neither text nor a finish_reason")
    thoughts, answer, has_ended = _separated(message, parts)
    text = answer.lstrip()
    if request.start:  # some servers echo it
        text = text.removeprefix(request.start.lstrip()) if text.startswith(request.start.lstrip()) else answer
    end = min((text.index(stop) for stop in request.stop if stop in text), default=None)
    at_limit, has_thought = finish in _FINISH_CUT_OFF and not has_ended, bool(thoughts or thought_tokens)
    cut_off = at_limit and end is None
    # Thoughts that the chat template opened carry no mark until they close.
    is_still_thinking = at_limit and (not answer.strip() or (room > 0 and not has_thought))
    if is_still_thinking or (cut_off and has_thought and (room == 0 or thought_tokens > room)):
        return Failure("malformed", OUT_OF_ROOM)
    if thoughts and not answer.strip():
        return Failure("malformed", "the reply has thoughts and no answer; check the server's reasoning parser")
    if content is None:
        return Failure("malformed", f"the reply has no text (finish_reason {finish})")
    listed = (choice.get("logprobs") or {}).get("content")
    tokens = [(one.get("token", ""), one["logprob"]) for one in listed or () if one.get("logprob") is not None]
    is_whole = listed is not None and len(tokens) == len(listed) and (tokens or not answer.strip())
    logprob = answer_logprob(tokens, thoughts, answer.strip(), request.stop) if is_whole else None
    if request.logprob and logprob is None:
        return Failure("unsupported", NO_LOGPROBS)
    fields = field_logprobs(tokens) if json_object(text) else {}
    return Reply(text[:end].rstrip(), "length" if cut_off else "stop", logprob=logprob, field_logprobs=fields)


def _separated(message: dict[str, Any], parts: list[dict[str, Any]]) -> tuple[str, str, bool]:
    """The thoughts, the answer, and whether the model ended its turn and the server let it write on."""
    said = [part for part in parts if part.get("type", "text") in ("text", "output_text") and not part.get("thought")]
    thoughts, answer = without_thoughts("".join(part.get("text") or "" for part in said))
    answer, *past_the_end = _END_OF_TURN.split(answer)
    answer = answer if "<s>" in answer else re.sub(r"</s>\s*\Z", "", answer)
    apart = str(message.get("reasoning") or message.get("reasoning_content") or "")
    in_parts = "".join(part.get("text") or part.get("type", "text") for part in parts if part not in said)
    return thoughts.strip() or apart.strip() or in_parts, _BOX.sub("", answer), bool(past_the_end)


def read_error_in_body(error: Any, model: str) -> Failure:
    """A gateway that has already sent status 200 gives the real one as the error's code."""
    code = str(error.get("code")) if isinstance(error, dict) else ""
    if re.fullmatch(r"[45]\d\d", code):
        return read_error(int(code), json.dumps(error), model)
    failure = read_error(200, json.dumps(error), model)
    return replace(failure, kind="unavailable") if failure.kind == "rejected" else failure
