"""The fast path: computes each distinct prefix once, then generates for all unfinished rows together."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from evaluate.models.engine.attention import Layout, PoolCache, PrefixTree, Span, pooled
from evaluate.models.engine.drafts import Draft, advance, guesses
from evaluate.models.engine.prompts import TokenizedPrompt

_LOGIT_ROWS = 64


@dataclass(slots=True)
class Work:
    """Tokens and sequences that went through the decoder, for progress, benchmarks and tests."""

    tokens: int = 0
    attended: int = 0
    logits: int = 0
    prompts: int = 0
    replies: int = 0


class _Writing:
    """A reply under way, with the slots of its prompt and of its tokens so far."""

    def __init__(self, draft: Draft, prompt: TokenizedPrompt, path: list[int]) -> None:
        self.draft, self.prompt, self.path = draft, prompt, path
        self.last_position = int(prompt.positions.max())
        self.guessed: dict[tuple[int, ...], int] = {}
        """For each way in which the reply was guessed to go on, the slot of its last token."""

    def accept_guess(self) -> bool:
        """Whether the newest token has been computed already, in which case its slot joins the path."""
        if self.draft.done or tuple(self.draft.tokens) not in self.guessed:
            return False
        self.path.append(self.guessed.pop(tuple(self.draft.tokens)))
        return True


def token_bytes(model: Any) -> int:
    """What one token's keys and values take."""
    config = model.config.get_text_config()
    heads = getattr(config, "num_key_value_heads", None) or config.num_attention_heads
    size = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    return int((2 * config.num_hidden_layers * heads * size + config.hidden_size) * model.dtype.itemsize)


class Decoder:
    def __init__(self, model: Any, memory_bytes: int) -> None:
        self._model, self._decoder = model, model.get_decoder()
        config = model.config.get_text_config()
        self.capacity = min(memory_bytes // token_bytes(model), 2**20)
        on_cpu = model.device.type == "cpu"
        self.pass_tokens, self._block = (512, 16) if on_cpu else (8192, 128)
        self.guess_tokens = 8
        """A pass of so few tokens takes little longer than one of a single token, so guesses fill it up."""
        self._closing: int | None = None
        self._hidden_size = config.hidden_size
        self.work = Work()
        self.forget()

    def forget(self) -> None:
        """Drop all keys and values."""
        self._tree, self._cache = PrefixTree(self.capacity), PoolCache(self.capacity)
        self._hidden: Tensor | None = None

    def prefill(self, prompts: Sequence[TokenizedPrompt]) -> list[list[int]]:
        """Compute what is not yet known of the prompts, and return their slots. Together they must fit the pool."""
        for prompt in prompts:  # what the batch needs is then the last to be evicted
            self._tree.match(prompt.keys)
        paths: list[list[int]] = []
        pieces: list[tuple[TokenizedPrompt, Span]] = []
        room = self.pass_tokens
        for prompt in prompts:
            path, start = self._tree.insert(prompt.keys)
            paths.append(path)
            while start < len(path):
                end = min(len(path), start + room)
                end = next((run.stop for run in prompt.two_way if end - 1 in run), end)
                pieces.append((prompt, Span(path, start, end, prompt.two_way)))
                room, start = room - (end - start), end
                if room <= 0:
                    self._prefill_pass(pieces)
                    pieces, room = [], self.pass_tokens
            self.work.prompts += 1
        if pieces:
            self._prefill_pass(pieces)
        return paths

    def logits(self, slots: list[int]) -> Tensor:
        """The logits that follow the tokens in these slots."""
        assert self._hidden is not None
        self.work.logits += len(slots)
        logits: Tensor = self._model.get_output_embeddings()(self._hidden[slots])
        return logits

    def logprobs(self, wanted: set[tuple[int, int]]) -> dict[tuple[int, int], float]:
        """For each slot and token, the log-probability that the token comes next."""
        tokens: dict[int, list[int]] = {}
        for slot, token in wanted:
            tokens.setdefault(slot, []).append(token)
        slots = sorted(tokens)
        found: dict[tuple[int, int], float] = {}
        for first in range(0, len(slots), _LOGIT_ROWS):
            some = slots[first : first + _LOGIT_ROWS]
            for slot, row in zip(some, self.logits(some).float().log_softmax(-1).cpu(), strict=True):
                found |= {(slot, token): float(row[token]) for token in tokens[slot]}
        return found

    def generate(self, drafts: Sequence[Draft], prompts: Sequence[TokenizedPrompt], paths: Sequence[list[int]]) -> None:
        rows = [_Writing(draft, prompt, list(path)) for draft, prompt, path in zip(drafts, prompts, paths, strict=True)]
        live = rows
        while live:
            self._advance(live)
            self.work.replies += sum(row.draft.done for row in live)
            live = [row for row in live if not row.draft.done]
            if live:
                self._decode_pass(live)
        for row in rows:
            self._tree.release(row.path[len(row.prompt.tokens) :])
            if len(row.draft.tokens) > 1:
                self._closing = row.draft.tokens[-2]

    def _advance(self, live: list[_Writing]) -> None:
        """Each row gets its next token, and one more for each token that had been guessed rightly."""
        for first in range(0, len(live), _LOGIT_ROWS):
            rows = live[first : first + _LOGIT_ROWS]
            slots = [slot for row in rows for slot in (row.path[-1], *row.guessed.values())]
            logits, place = self.logits(slots), {slot: number for number, slot in enumerate(slots)}
            going_on = rows
            while going_on:
                advance([row.draft for row in going_on], logits[[place[row.path[-1]] for row in going_on]])
                going_on = [row for row in going_on if row.accept_guess()]
            for row in rows:
                self._tree.release(list(row.guessed.values()))

    def _decode_pass(self, live: list[_Writing]) -> None:
        """A guessed token is computed as a row of its own, exactly as it would be in a later pass."""
        spare = max(0, self.guess_tokens // len(live) - 1)
        inputs: list[tuple[int, int, list[int]]] = []
        for row in live:
            written, position = tuple(row.draft.tokens), row.last_position + len(row.draft.tokens)
            most = min(spare, row.draft.room - 1)
            ahead = guesses(row.prompt.tokens, written, self._closing, most) if most else []
            own, *slots = self._tree.take(1 + len(ahead))
            row.path.append(own)
            row.guessed = {written + guess: slot for guess, slot in zip(ahead, slots, strict=True)}
            inputs.append((written[-1], position, row.path))
            for guess in ahead:
                branch = [row.guessed[written + guess[:length]] for length in range(1, len(guess) + 1)]
                inputs.append((guess[-1], position + len(guess), row.path + branch))
        self._forward(
            self._embed([token for token, _, _ in inputs]),
            torch.tensor([position for _, position, _ in inputs]).expand(len(live[0].prompt.positions), -1),
            [Span(path, len(path) - 1, len(path)) for _, _, path in inputs],
            block=1,
        )

    def _embed(self, tokens: list[int]) -> Tensor:
        embeddings: Tensor = self._model.get_input_embeddings()(torch.tensor(tokens, device=self._model.device))
        return embeddings

    def _prefill_pass(self, pieces: list[tuple[TokenizedPrompt, Span]]) -> None:
        embeddings = self._embed([token for prompt, span in pieces for token in prompt.tokens[span.start : span.end]])
        image_rows: list[int] = []
        image_features: list[Tensor] = []
        offset = 0
        for prompt, span in pieces:
            for indices, features in prompt.features:
                rows = [row for row, index in enumerate(indices) if span.start <= index < span.end]
                image_rows += [offset + indices[row] - span.start for row in rows]
                image_features.append(features[rows])
            offset += span.end - span.start
        deepstack: dict[str, Any] = {}
        if image_rows:
            first, *later = torch.cat(image_features).to(embeddings).split(self._hidden_size, dim=1)
            embeddings[image_rows] = first
            if later:
                is_image = torch.zeros(1, len(embeddings), dtype=torch.bool)
                is_image[0, image_rows] = True
                deepstack = {"visual_pos_masks": is_image, "deepstack_visual_embeds": later}
        positions = torch.cat([prompt.positions[:, span.start : span.end] for prompt, span in pieces], dim=1)
        self._forward(embeddings, positions, [span for _, span in pieces], self._block, **deepstack)

    def _forward(self, embeddings: Tensor, positions: Tensor, spans: list[Span], block: int, **inputs: Any) -> None:
        layout = Layout(spans, block, embeddings.device)
        self._cache.slots = layout.slots
        positions = positions.to(embeddings.device)
        with pooled(self._decoder):
            hidden = self._decoder(
                inputs_embeds=embeddings[None],
                position_ids=positions if len(positions) == 1 else positions[:, None],
                cache=self._cache,
                use_cache=True,
                layout=layout,
                **inputs,
            ).last_hidden_state[0]
        if self._hidden is None:
            self._hidden = hidden.new_empty(self.capacity + 1, self._hidden_size)
        self._hidden[layout.slots] = hidden
        self.work.tokens += len(hidden)
        self.work.attended += sum((span.start + span.end + 1) * (span.end - span.start) // 2 for span in spans)
